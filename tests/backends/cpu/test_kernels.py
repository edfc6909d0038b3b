"""Every kernel against the reference, on odd sizes and every instruction set."""

import shutil

import pytest

from tests.support import kernel_cases, native

each_kernel = pytest.mark.parametrize(
    "generator", kernel_cases.GENERATORS, ids=lambda g: g.__name__
)
each_target = pytest.mark.parametrize("target", native.runnable_targets(), ids=lambda t: t.name)


@each_target
@each_kernel
@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 30), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_between_guard_pages(generator, target, seeds):
    for seed in seeds:
        print("seed", seed, flush=True)
        with native.between_guard_pages():
            kernel_cases.check(generator, 100 * target.lanes + seed, target)


@pytest.mark.slow
@each_kernel
def test_on_emulated_neon(generator):
    missing = [tool for tool in ("aarch64-linux-gnu-gcc", "qemu-aarch64") if not shutil.which(tool)]
    assert not missing, "install qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
    for seed in range(8):
        print("seed", seed, flush=True)
        with native.emulated():
            kernel_cases.check(generator, seed, native.NEON)
