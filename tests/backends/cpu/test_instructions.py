"""What LLVM makes of the register tile, on instruction sets that the host may lack."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from lamella.backends import Precision, Settings
from lamella.backends.cpu.codegen.machine import assembly
from lamella.backends.cpu.kernels.matmul import multiply
from lamella.backends.cpu.schedule import Schedule
from lamella.backends.cpu.target import EXTENSIONS, TARGETS, extended
from lamella.backends.strided.fusion import Fusion
from lamella.backends.strided.views import View


@pytest.mark.parametrize(
    ("name", "dots", "numbers", "instruction"),
    [
        ("avx512", False, "fp32", r"vfmadd\d+ps.*zmm"),
        ("avx512", False, "fp16", r"vfmadd\d+ps.*zmm"),
        ("avx512", False, "int8", r"vpmaddwd.*zmm"),
        ("avx512", True, "int8", r"vpdpbusd.*zmm"),
        ("avx512", True, "bf16", r"vdpbf16ps.*zmm"),
        ("avx2", False, "fp32", r"vfmadd\d+ps.*ymm"),
        ("avx2", False, "fp16", r"vfmadd\d+ps.*ymm"),
        ("avx2", False, "int8", r"vpmaddwd.*ymm"),
        ("avx2", True, "int8", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("neon", False, "fp32", r"fmla"),
        ("neon", True, "int8", r"sdot"),
        ("neon", True, "bf16", r"bfdot"),
    ],
)
def test_the_inner_loop_uses_its_instruction_and_spills_no_vector(name, dots, numbers, instruction):
    triple = ("aarch64" if name == "neon" else "x86_64") + "-unknown-linux-gnu"
    target = extended(replace(TARGETS[name], triple=triple), EXTENSIONS[name] if dots else ())
    settings = Settings(1, precision=Precision(numbers.replace("int8", "fp32")))
    schedule = Schedule(target, settings, mock.Mock())
    data, weights = (np.uint8, np.int8) if numbers == "int8" else (np.float32, np.float32)
    x = View.dense((48, 256), np.dtype(data))
    w = schedule.weights(("ones", numbers), np.full((256, 192), 100, weights))
    multiply(schedule, [x, w], Fusion.none((48, 192)))

    blocks = re.split(r"\n\.LBB\w+:|\n\s+(?:j\w+|b\.\w+)\s", assembly(schedule.steps[-1].kernel))
    loop = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    tile = target.tiles[0]
    assert len(re.findall(instruction, loop)) == 4 * tile.rows * tile.vectors
    assert not re.findall(r"[yz]mm\d+, -?\d*\(%rsp\)|st[rp]\s+q.*\[sp", loop)
