"""The Python examples in the README and the manual run, a page at a time."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A block fenced "python no-run" does not match.
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
OPTIONAL_LIBRARIES = re.compile(r"opencl|cuda|halide|openvino|dask|distributed", re.IGNORECASE)


def script_of(page):
    """A page's examples on their own lines, so that a traceback's line numbers are the page's."""
    text = page.read_text(encoding="utf-8")
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


def small_cnn():
    random = np.random.default_rng(0)
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (16, 8, 3, 3), "b2": (16,), "w3": (10, 16)}
    weights = [
        numpy_helper.from_array(random.normal(0, 0.2, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]

    def node(operator, name, *inputs, output=None, **attributes):
        return helper.make_node(operator, inputs, [output or name], name, **attributes)

    nodes = [
        node("Conv", "conv1", "input", "w1", "b1", pads=[1] * 4),
        node("Relu", "relu1", "conv1"),
        node("MaxPool", "pool1", "relu1", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "conv2", "pool1", "w2", "b2", pads=[1] * 4),
        node("Relu", "relu2", "conv2"),
        node("GlobalAveragePool", "pool2", "relu2"),
        node("Flatten", "flatten", "pool2"),
        node("Gemm", "classifier", "flatten", "w3", output="logits", transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "small_cnn",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["N", 3, 32, 32])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 10])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def run_page(page, folder):
    """In a process of its own, since examples register layers and set variables."""
    onnx.save(small_cnn(), folder / "model.onnx")
    script = folder / f"{page.stem}_examples.py"
    script.write_text(script_of(page), encoding="utf-8")
    return subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, check=False
    )


def pages_with_examples():
    for page in PAGES:
        if script := script_of(page):
            marks = [pytest.mark.slow] if OPTIONAL_LIBRARIES.search(script) else []
            yield pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_a_page_runs(page, tmp_path):
    result = run_page(page, tmp_path)
    assert result.returncode == 0, result.stderr


def test_blocks_share_a_namespace_and_a_failure_names_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n```python no-run\nx = 2\n```\n"
        "- In a list:\n  ```python\n  raise ValueError(x)\n  ```\n"
    )
    result = run_page(page, tmp_path)
    assert "line 9," in result.stderr
    assert "ValueError: 1" in result.stderr
