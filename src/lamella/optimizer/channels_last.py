"""Quantised networks that onnxruntime has saved with their channels last."""

from lamella.graph import Layer, OutputSlot, constant_value
from lamella.graph.rewriter import Edit
from lamella.layers import Activation, Dequantize, Elementwise, Quantize, Transpose
from lamella.optimizer.matching import finish, is_described
from lamella.optimizer.rewrite import rewrite
from lamella.optimizer.transposes import permutation_of

_DEEPEST = 3  # A Quantize, its arithmetic, and the Dequantizes.


@rewrite(Quantize)
def sink_channels_last(layer: Quantize) -> bool:
    """Do quantised arithmetic ahead of the transposes that put its operands' channels last.

    It can then be a convolution's epilogue. The transpose of its result cancels the next one's.
    """
    if not is_described(layer) or (rank := layer.outputs[0].described.rank) < 3:
        return False
    order = [0, *range(2, rank), 1]

    def is_movable(above: Layer, depth: int) -> bool:
        if not is_described(above) or above.redefines:
            return False
        if isinstance(above, Transpose):
            return depth == _DEEPEST and permutation_of(above) == order
        kind = (Quantize, Activation | Elementwise, Dequantize, ())[depth]
        variables = [x for x in above.sources if not _is_number(x)]
        if not isinstance(above, kind) or not variables:
            return False
        if isinstance(above, Quantize | Dequantize) and variables != [above.sources[0]]:
            return False
        return all(is_movable(x.layer, depth + 1) for x in variables)

    def moved(x: OutputSlot) -> OutputSlot:
        if isinstance(x.layer, Transpose):
            return x.layer.sources[0]
        if _is_number(x):
            return x
        return Edit(x.layer).add(x.layer.clone(), *map(moved, x.layer.sources))

    if not is_movable(layer, 0):
        return False
    edit, y = Edit(layer), layer.outputs[0]
    return finish(edit, y, edit.add(Transpose(tuple(order)), moved(y)))


def _is_number(x: OutputSlot) -> bool:
    value = constant_value(x)
    return value is not None and value.size == 1 and value.ndim <= 1
