"""Graph rewrites that hold for every back end. Each is listed here, in the order that they run."""

from collections.abc import Callable

from lamella.graph import Layer, Network, bodies_of
from lamella.layers import Dequantize, Int4MatMul
from lamella.layers.quantized_blocks import PackedBlocks
from lamella.optimizer.activations import recognise_gelu, recognise_silu
from lamella.optimizer.attention import recognise_attention, share_repeated_heads
from lamella.optimizer.barriers import with_barriers
from lamella.optimizer.blocks import repack_int4, unpack_blocks
from lamella.optimizer.channels_last import sink_channels_last
from lamella.optimizer.constants import fold_constants
from lamella.optimizer.custom_fusion import attach_following, detach_all
from lamella.optimizer.duplicates import merge_duplicates
from lamella.optimizer.no_ops import remove_neutral_operand, remove_no_op, remove_round_trip
from lamella.optimizer.norms import (
    absorb_scale_and_bias,
    recognise_group_normalization,
    recognise_normalization,
)
from lamella.optimizer.padding import fold_padding
from lamella.optimizer.phase import complete_atan2
from lamella.optimizer.quantized import (
    fold_quantize_scale,
    keep_weights_packed,
    move_quantized,
    recognise_dequantize,
    use_integer_product,
)
from lamella.optimizer.repeats import roles_in
from lamella.optimizer.reshapes import merge_reshapes, unflatten_rows
from lamella.optimizer.rewrite import Rewrite, Rewriter
from lamella.optimizer.rotary import rotate_halves
from lamella.optimizer.scales import expand_batch_normalization, fold_scale_after, fold_scale_before
from lamella.optimizer.siblings import merge_siblings
from lamella.optimizer.slices import hoist_slice
from lamella.optimizer.transposes import (
    hoist_transpose,
    merge_transposes,
    recognise_depth_to_space,
    transpose_as_reshape,
)

__all__ = ["fit_blocks", "optimize", "use_integers"]


def optimize(network: Network, *, fusion: bool = True) -> None:
    """Simplify a network in place and, with `fusion`, merge layers into fewer and larger ones.

    The pipeline calls this with every tensor described. A user may call it with none described,
    and the rewrites that need shapes then do nothing. No rewrite records a guard on a size. Bodies
    of control flow are left as they are, and layers pinned to different back ends stay apart.
    """
    network.remove_unused()
    if not fusion:
        detach_all(network)
    with with_barriers(network):
        rewriter = Rewriter(network, roles_in(network))
        _simplify(rewriter)
        rewriter.sweep(complete_atan2)
        if fusion:
            before = rewriter.applied
            _fuse(rewriter)
            if rewriter.applied > before:
                _simplify(rewriter)
        else:
            rewriter.sweep(hoist_slice)
        # These come last, because the patterns above look for transposes where exporters put them.
        before = rewriter.applied
        rewriter.sweep(sink_channels_last)
        rewriter.sweep(recognise_depth_to_space, hoist_transpose)
        rewriter.sweep(transpose_as_reshape)
        if rewriter.applied > before:
            _simplify(rewriter)


def use_integers(network: Network) -> None:
    """Turn a quantised model's float products into integer ones. It must precede `optimize`."""
    for layer in network:
        for body in bodies_of(layer).values():
            use_integers(body)
    if any(isinstance(layer, Dequantize) for layer in network):
        rewriter = Rewriter(network)
        rewriter.sweep(recognise_dequantize)
        rewriter.sweep(use_integer_product, keep_weights_packed, move_quantized)
        rewriter.sweep(fold_constants)
        rewriter.sweep(fold_quantize_scale)


def fit_blocks(network: Network, has_kernel: Callable[[Layer], bool]) -> None:
    """Unpack the weights of those layers in blocks for which there is no kernel."""

    def unpack_blocks_without_kernel(layer: PackedBlocks) -> bool:
        return not has_kernel(layer) and unpack_blocks(layer)

    for layer in network:
        for body in bodies_of(layer).values():
            fit_blocks(body, has_kernel)
    if any(isinstance(layer, PackedBlocks | Int4MatMul) for layer in network):
        rewriter = Rewriter(network)
        rewriter.sweep(repack_int4)
        rewriter.sweep(Rewrite(unpack_blocks_without_kernel, (PackedBlocks,)))


def _simplify(rewriter: Rewriter) -> None:
    rewriter.sweep(fold_constants, remove_no_op, remove_round_trip, remove_neutral_operand)
    rewriter.sweep(merge_reshapes, merge_transposes)
    merge_duplicates(rewriter)
    rewriter.network.remove_unused()


def _fuse(rewriter: Rewriter) -> None:
    # Patterns come first, while their factors have not yet been folded into weights.
    rewriter.sweep(
        recognise_gelu,
        recognise_silu,
        recognise_normalization,
        recognise_group_normalization,
        recognise_attention,
        rotate_halves,
        fold_padding,
    )
    rewriter.sweep(absorb_scale_and_bias, unflatten_rows, share_repeated_heads)
    # A scale between two products folds into the first, whose bias can always absorb a shift.
    rewriter.sweep(fold_scale_after)
    rewriter.sweep(fold_scale_before)
    rewriter.sweep(hoist_slice)  # Before siblings merge, as it does not pass their Split.
    rewriter.sweep(attach_following)
    rewriter.sweep(expand_batch_normalization, merge_siblings)
