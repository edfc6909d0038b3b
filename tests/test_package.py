"""The names of the package, which are imported on first use."""

import subprocess
import sys

import pytest

import lamella


def test_importing_loads_only_the_errors_and_the_fork_hooks():
    script = "import sys, lamella; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    modules = done.stdout.split()
    own = {name for name in modules if name.startswith("lamella")}
    assert own == {"lamella", "lamella.errors", "lamella.forks"}
    assert "numpy" not in modules


@pytest.mark.parametrize("name", lamella.__all__)
def test_every_public_name_exists(name):
    assert getattr(lamella, name).__name__.rpartition(".")[2] == name


def test_every_name_with_a_home_is_public():
    assert set(lamella._HOMES) <= set(dir(lamella))


@pytest.mark.parametrize("name", ["compiel", "__wrapped__", "a.b", ""])
def test_other_names_are_missing(name):
    assert not hasattr(lamella, name)
