"""The command as a whole: its help, its exit codes and its progress display."""

import subprocess
import sys

import pytest

from lamella.cli.display import progress_display


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "lamella", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--labels" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"onnx", "llvmlite", "PIL", "rich", "huggingface_hub"}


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
