"""Write docs/operators.md from the ONNX reader's tables: python scripts/operator_table.py"""

from collections import defaultdict
from pathlib import Path
from typing import NoReturn

import onnx

from lamella.formats.onnx.node import DOMAINS

OPERATORS = {(domain, name): f for domain, table in DOMAINS.items() for name, f in table.items()}
PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

INTRODUCTION = """\
# ONNX operators

`python scripts/operator_table.py` generates this page from the reader and from onnx {version}.

Lamella reads ONNX from opset 7 on, by each opset's own rules, and judges a file by its operators,
not by its version number. `engine.steps` shows which back end runs each layer of a model.

| Read by | Meaning |
|---|---|
| a file name | That file in `src/lamella/formats/onnx/operators/` builds its layers |
| its definition | The standard defines it as a function of other operators, which is read |
| not supported | The node loads as a `StandIn` layer, and `compile` raises `UnsupportedError` |

A model's own functions are read in place of their calls. An attribute that Lamella does not know
makes a node unsupported, in every domain, since it might change the result. So does an AveragePool
with strides, dilations, `ceil_mode`, `count_include_pad` and no padding, for which the standard's
tests and ONNX Runtime give different answers.
"""


def page() -> str:
    versions, defined = defaultdict(list), set()
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[schema.domain, schema.name].append(schema.since_version)
        if schema.has_function:
            defined.add((schema.domain, schema.name))
    lines, last = [INTRODUCTION.format(version=onnx.__version__).rstrip()], None
    for key in sorted({*versions, *OPERATORS}):
        domain, name = key
        if domain != last:
            lines += ["", f"## {domain or 'ai.onnx'}", ""]
            lines += ["| Operator | Versions | Read by |", "|---|---|---|"]
        # A function that never returns is there only to say what to do instead.
        if key in OPERATORS and OPERATORS[key].__annotations__.get("return") is not NoReturn:
            reader = f"`{OPERATORS[key].__module__.rpartition('.')[2]}.py`"
        else:
            reader = "its definition" if key in defined else "not supported"
        # The version in force at opset 7, and those after it.
        floor = max((v for v in versions[key] if v <= 7 and not domain), default=0)
        shown = ", ".join(str(v) for v in sorted(versions[key]) if v >= floor)
        lines.append(f"| {name} | {shown} | {reader} |")
        last = domain
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
