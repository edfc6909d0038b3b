"""The `lamella` command."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from lamella.cli.bench import bench
from lamella.cli.display import note
from lamella.cli.run import run
from lamella.errors import LamellaError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # Plain help starts faster, and leaves brackets in messages alone.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(bench)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"lamella {version('lamella')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run trained neural networks on kernels generated for this processor."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit. A user's mistake gives one message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label may not fit the encoding.
    try:
        app(arguments, prog_name="lamella")
    except (LamellaError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
    except MemoryError as error:
        note(f"error: out of memory; try smaller inputs. {error}".strip())
        sys.exit(1)
