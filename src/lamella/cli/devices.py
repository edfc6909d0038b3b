"""`lamella devices`: which back ends work here."""

from lamella.backends import registry
from lamella.cli.display import print_table
from lamella.errors import LamellaError


def devices() -> None:
    """List the back ends and devices that work here, and how to get the others."""
    rows = [("back end", "works", "devices, or what is missing")]
    for name in registry.names():
        try:
            works, lines = "yes", registry.start(name).devices()
        except LamellaError as error:
            works, lines = "no", str(error).split("cannot start: ", 1)[-1].splitlines()
        first, *others = lines or [""]
        rows += [(name, works, first), *(("", "", line) for line in others)]
    print_table(rows, "<<<")
