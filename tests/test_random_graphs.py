"""A quick slice of the random networks. tests/support/random_graphs.py runs many more."""

import pytest

from tests.support.random_graphs import check


@pytest.mark.parametrize("seed", range(100))
def test_optimised_on_the_reference_back_end(seed):
    check(seed, backends=["reference"])


@pytest.mark.parametrize("seed", range(100, 120))
def test_generated_code(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(120, 320))
def test_more_generated_code(seed):
    check(seed, fusion=seed % 4 > 0)
