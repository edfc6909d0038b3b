"""Choosing the layout of B's panels, so that an engine's plans can share them."""

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.kernels.gemm import paired
from lamella.backends.cpu.kernels.gemm.paired.choice import LEAST_ROWS
from lamella.backends.cpu.kernels.gemm.paired.weights import PairedWeights
from lamella.backends.cpu.kernels.gemm.shape import Gemm
from lamella.backends.cpu.target import Tile
from lamella.sizes import hint

_LARGE = 1 << 18  # Weights. Reading so many takes far longer than a step that balances a few rows.


def choose_layout(builder: CpuBuilder, gemm: Gemm) -> tuple[Tile, PairedWeights | None]:
    """The tile, whose width the panels have, and the packed weights if the products are paired.

    Few rows by a large matrix are bound by reading it, in any layout. So they take the one that an
    earlier plan has packed, as a decoder's tokens do after its prompt.
    """
    constant, layouts = gemm.b.constant(), builder.settings.layouts
    is_large = constant and gemm.b.rank == 3 and constant[1].size >= _LARGE
    key = (
        (constant[0], builder.target.name, repr(gemm.microkernel))
        if constant and is_large
        else None
    )
    tile, is_paired = layouts.get(key if hint(gemm.m) < LEAST_ROWS else None, (None, False))
    weights = paired.choose(builder, gemm, tile if is_paired else None)
    if weights or is_paired or not tile:
        plain = gemm.microkernel.best_tile(builder.target, gemm.m, gemm.n)
        tile = weights.tile if weights else plain
    if key:
        layouts.setdefault(key, (tile, bool(weights)))
    return tile, weights
