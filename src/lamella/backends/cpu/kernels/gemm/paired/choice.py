"""Deciding whether paired products pay."""

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.values import F32
from lamella.backends.cpu.kernels.gemm.paired.operands import balancing_cycles
from lamella.backends.cpu.kernels.gemm.paired.weights import PairedWeights, balance_b, pack
from lamella.backends.cpu.kernels.gemm.shape import Gemm, merged
from lamella.backends.cpu.microkernels.paired import PAIRED
from lamella.backends.cpu.partition import LEAST_CYCLES
from lamella.backends.cpu.target import Tile
from lamella.sizes import hint, product, same

LEAST_ROWS = 24  # With fewer, a GEMM is bound by loading its weights.
# The expected share of a GEMM's time that is saved. It is a quarter with a core to itself, and
# nothing while a second hardware thread keeps that core's adders busy.
_SAVING = 1 / 5
# A balanced A that would fill this many level-2 caches goes through memory, at a cost per vector.
_CACHES, _MEMORY_CYCLES = 16, 20
_ROWS_PER_CACHE = 168


def choose(builder: CpuBuilder, gemm: Gemm, tile: Tile | None = None) -> PairedWeights | None:
    """B packed for paired products, unless plain ones are as fast or more accurate.

    A `tile` is one that B is packed for already, and then speed is not weighed.
    """
    target, constant = builder.target, gemm.b.constant()
    if not (target.separate_adders and builder.settings.winograd and constant):
        return None
    one_matrix = not gemm.batch and same(gemm.b.shape[0], 1)
    contiguous = same(merged(gemm.k_spans)[-1].stride, 1)
    if not (gemm.microkernel.pairable and one_matrix and contiguous) or gemm.density < 1:
        return None
    m, k, n = hint(gemm.m), int(product(gemm.b.shape[:-1])), int(gemm.n)
    if tile is None and (m < LEAST_ROWS or not _pays(builder, gemm, m, k, n)):
        return None
    (key, weights), dtype = constant, gemm.microkernel.b
    tile = tile or PAIRED.best_tile(target, m, n)
    if (key, tile, dtype) not in builder.paired:
        balanced = balance_b(weights.reshape(k, n).astype(F32, copy=False))
        builder.paired[key, tile, dtype] = balanced and pack(builder, key, balanced, tile, dtype)
    found: PairedWeights | None = builder.paired[key, tile, dtype]
    return found


def _pays(builder: CpuBuilder, gemm: Gemm, m: int, k: int, n: int) -> bool:
    target = builder.target
    saved = _SAVING * k * n / (2 * target.lanes)
    spent = balancing_cycles(target, k) + 2 * n / target.lanes
    # A large balanced A is made and used band by band, if a band has rows enough.
    is_chained = (
        builder.settings.fusion and _ROWS_PER_CACHE * k * F32.itemsize <= target.cache_bytes
    )
    if m * k * F32.itemsize > _CACHES * target.cache_bytes and not is_chained:
        spent += _MEMORY_CYCLES * k / target.lanes
    # Overlapping windows make the balanced A several times as large as the image.
    affordable = max(hint(product(gemm.a.shape)), target.cache_bytes)
    return m * (saved - spent) >= 3 * LEAST_CYCLES and (m * k <= affordable or is_chained)
