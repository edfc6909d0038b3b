import gc

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.collector import collecting_seldom, release_compiler_pages


def test_the_threshold_comes_back_after_nested_blocks_and_errors():
    before = gc.get_threshold()
    with collecting_seldom():
        with collecting_seldom():
            pass
        assert gc.get_threshold() > before
    with pytest.raises(KeyError), collecting_seldom():
        raise KeyError
    assert gc.get_threshold() == before


def test_llvm_compiles_and_its_code_runs_after_its_pages_are_released():
    def engine(operation):
        network = lamella.Network()
        x = network.add_input("x", (5,))
        network.add_output("y", network.add(layers.Elementwise(operation), x, x))
        return lamella.compile(network)

    x, before = np.arange(5, dtype=np.float32), engine("add")
    release_compiler_pages()
    assert (before.run({"x": x})["y"] == x + x).all()
    assert (engine("multiply").run({"x": x})["y"] == x * x).all()
