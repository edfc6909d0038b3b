"""The command as a whole: its help, its exit codes and its progress display."""

import subprocess
import sys
from pathlib import Path

import pytest

from lamella.cli import COMMANDS
from lamella.cli.display import progress_display

HEAVY = {"onnx", "llvmlite", "PIL", "rich", "huggingface_hub", "distributed", "lamella.runtime"}


def imported_by(*arguments):
    """What a new process prints, and the modules that it has by its end."""
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    script = f"{report}; from lamella.cli import main; main()"
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, set(done.stderr.split())


def test_help_lists_every_command_and_imports_none():
    text, modules = imported_by("--help")
    assert all(f"  {name} " in text for name in COMMANDS)
    assert "typer" in modules
    assert not modules & {*HEAVY, "numpy"}


@pytest.mark.parametrize(
    "command", ["run", "batch", "bench", "inspect", "draw", "profile", "compare"]
)
def test_the_help_of_a_command_imports_nothing_heavy(command):
    text, modules = imported_by(command, "--help")
    assert "--threads" in text
    assert not modules & HEAVY


def test_the_manual_has_every_command():
    manual = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"`lamella {name}`" not in manual] == []


def test_version(lamella):
    assert lamella("--version").out.startswith("lamella 0.")


@pytest.mark.parametrize("line", ["", "walk", "run", "run m --top 0", "bench m --threads many"])
def test_wrong_usage(lamella, line):
    outcome = lamella(line)
    assert outcome.code == 2
    assert "Usage: lamella" in outcome.err


def test_progress_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_display() as advance:
        advance("[/layer]", 3, 7)
    out, err = capsys.readouterr()
    assert out == ""
    assert "[/layer] 3/7" in err
