"""What the tests of the runtime share: one small model, and scripts in processes of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from tests.support.onnx_graph import Graph

ROOT = Path(__file__).resolve().parents[2]


def dense(width=8, seed=0):
    """A model of `relu(x0 @ w)` for any number of rows, and its weights."""
    g = Graph()
    weights = np.random.default_rng(seed).integers(-3, 4, (width, width)).astype(np.float32)
    return g.model(g.Relu(g.input(("rows", 2), width) @ weights)), weights


def assert_dense(engine, weights, rows=3):
    x = np.random.default_rng(rows).integers(-3, 4, (rows, len(weights))).astype(np.float32)
    (y,) = engine.run({"x0": x}).values()
    np.testing.assert_array_equal(y, np.maximum(np.einsum("ij,jk", x, weights), 0), strict=True)


def start(script, *arguments, **environment):
    """A Python process that has `lamella`, `np`, `os`, `sys` and the functions above."""
    header = "import os, sys, lamella, numpy as np\n"
    if "dense" in script:
        header += "from tests.support.serving import assert_dense, dense\n"
    command = [sys.executable, "-c", header + textwrap.dedent(script), *map(str, arguments)]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, text=True, **pipes)


def finish(process, status=0):
    """The process's output, once it has ended with this status. The timeout only ends a hang."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output


def run_script(script, *arguments, **environment):
    return finish(start(script, *arguments, **environment))
