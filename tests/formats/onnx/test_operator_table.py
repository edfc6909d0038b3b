import onnx
import pytest

from scripts.operator_table import PAGE, page


def test_the_page_is_current():
    written = PAGE.read_text(encoding="utf-8")
    if f"from onnx {onnx.__version__}." not in written:
        pytest.skip("the page lists the operators of another release of onnx")
    assert written == page(), "run: python scripts/operator_table.py"
