"""Resident memory over many runs of varying sizes, and over many engines made and dropped.

    python scripts/soak.py --runs 10000 --engines 200

It prints JSON: megabytes after the first tenth of each, and at the end. It needs Linux.
"""

import argparse
import ctypes
import gc
import json
import mmap
import os
import tempfile
from pathlib import Path

import numpy as np

import lamella
from lamella import layers

random = np.random.default_rng(0)


def state():
    """Megabytes resident, held once the C library has returned what is free, and of code."""
    gc.collect()
    code = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, rights, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        code += (end - start) * ("x" in rights and not name)
    before, files = resident(), len(os.listdir("/proc/self/fd"))
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return {"resident": before, "held": resident(), "code": round(code / 1e6, 3), "files": files}


def resident():
    return round(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6, 1)


def engine_of(number):
    """Each number gives other weights and other kernels."""
    network = lamella.Network()
    x = network.add_input("x", ("batch", 3, "height", "width"))
    y = network.add(layers.Convolution(), x, random.standard_normal((8, 3, 3, 3), np.float32))
    y = network.add(layers.Activation("clip", 0, 6 + number), y)
    y = network.add(layers.Reduce("mean", False), y, [2, 3])
    y = network.add(layers.MatMul(), y, random.standard_normal((8, 30_000 + number), np.float32))
    network.add_output("y", y)
    return lamella.compile(network)


def image():
    batch, height, width = random.integers((1, 3, 3), (3, 64, 64))
    return {"x": np.ones((batch, 3, height, width), np.float32)}


def soak(count, turn):
    states = {}
    for number in range(1, count + 1):
        turn(number)
        if number in (count // 10, count):
            states["end" if states else "start"] = state()
    return states


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--engines", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["LAMELLA_CACHE_DIR"]:
        engine = engine_of(0)
        runs = soak(arguments.runs, lambda number: engine.run(image()))
        engines = soak(arguments.engines, lambda number: engine_of(number).run(image()))
    print(json.dumps({"runs": runs, "engines": engines}))


if __name__ == "__main__":
    main()
