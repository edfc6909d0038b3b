"""Which tensors of a graph have onnxruntime's blocked layout, NCHWc, and how to do without it.

Such a tensor says that it is [N, C, H, W], with C padded to whole blocks, but is stored as
[N, C / block, H, W, block]. The reader holds it in the plain order, and without the padding.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto

from lamella.errors import ModelError, UnsupportedError
from lamella.formats.onnx.blocked_filters import BLOCKS, Filters, block_by_magnitudes, block_of_host
from lamella.formats.onnx.ordering import ordered, reads
from lamella.graph import Array

DOMAIN = "com.microsoft.nchwc"
ADVICE = "use the original model, or save it with graph_optimization_level at ORT_ENABLE_EXTENDED"

# onnxruntime applies these to blocked tensors, as the order of elements does not matter to them.
_ELEMENTWISE = """
    Abs Add Celu Clip Div Elu Erf Exp FastGelu Gelu HardSigmoid HardSwish Identity LeakyRelu Max Min
    Mish Mul Neg QuickGelu Relu Selu Sigmoid Softplus Softsign Sub Sum Swish Tanh ThresholdedRelu
"""


@dataclass(eq=False)
class _Channels:
    """Blocked tensors that have the same channels."""

    tensors: list[str] = field(default_factory=list)
    padded: int = 0  # Their number in the file, if any weights state it.
    needed: float = 0  # How many of the first ones count. Infinity stands for all.


class Blocking:
    """A survey of one graph. `constant` gives the value of a name, if that is a constant."""

    def __init__(self, graph: GraphProto, constant: Callable[[str], Array | None]) -> None:
        self.filters: dict[str, Filters] = {}  # By the convolution's output.
        self.views: set[str] = set()  # The results of Reshapes that do nothing in the plain order.
        self._constant, self._channels = constant, dict[str, _Channels]()
        self._inputs: dict[str, str] = {}  # Each convolution's, by its output.
        self._stated: list[tuple[str, int]] = []  # The numbers of channels that leave the layout.
        self._blocks = {*BLOCKS}
        for node in ordered(graph.node):
            if node.domain == DOMAIN or any(name in self._channels for name in reads(node)):
                self._visit(node)
        for name in (output.name for output in graph.output if output.name in self):
            raise UnsupportedError(f"the output {name!r} is in a blocked layout; {ADVICE}")
        self.block = self._choose_block()
        for output, x in self._inputs.items():
            self._need_inputs(self.filters[output], x)

    def __contains__(self, name: str) -> bool:
        return name in self._channels

    def width(self, name: str) -> int | None:
        """How many channels are kept of a blocked tensor. None is all that it comes with."""
        channels = self._channels[name]
        count = min(channels.needed or math.inf, channels.padded or math.inf)
        return None if count == math.inf else int(count)

    def padding(self, name: str) -> int:
        """How many channels are dropped."""
        width, padded = self.width(name) or 0, self._channels[name].padded
        return padded - width if padded else -width % self.block

    def _visit(self, node: NodeProto) -> None:
        kind, numbers = node.op_type, {a.name: a.i for a in node.attribute}
        inputs = [*node.input, *[""] * 4]
        x, y, blocked = inputs[0], "".join(node.output[:1]), [n for n in inputs if n in self]
        others = [self._constant(name) for name in node.input if name and name not in self]
        scalars = all(value is not None and value.size == 1 for value in others)
        if (node.domain, kind) == (DOMAIN, "ReorderInput") and not blocked:
            self._join(y)
        elif (node.domain, kind) == (DOMAIN, "Conv") and (not inputs[3] or inputs[3] in self):
            self._visit_convolution(node, inputs, numbers.get("group", 1))
        elif node.domain == DOMAIN and blocked == [x] and kind == "ReorderOutput":
            self._stated.append((x, numbers.get("channels", 0)))
            self._join(x, needed=numbers.get("channels", 0))
        elif node.domain == DOMAIN and blocked == [x] and kind not in ("Conv", "ReorderInput"):
            self._join(y, x)
        elif kind in _ELEMENTWISE.split() and scalars:
            self._join(y, *blocked)
        elif kind == "Concat" and not others and numbers.get("axis") == 1:
            for name in (y, *blocked):
                self._join(name, needed=math.inf)
        elif kind == "Reshape" and blocked == [x] and self._is_view(self._constant(inputs[1]), y):
            self._join(y, x)
        else:
            raise _unknown_use(node)

    def _visit_convolution(self, node: NodeProto, inputs: list[str], groups: int) -> None:
        (x, weights, _, addend, *_), y = inputs, "".join(node.output[:1])
        stored = self._constant(weights)
        if stored is None or stored.ndim != 4 or not stored.size or stored.dtype.kind != "f":
            raise _unknown_use(node)
        filters = self.filters[y] = Filters(stored, max(groups, 1), x in self)
        self._blocks = {block for block in self._blocks if filters.fit(block)}
        self._join(y, *filter(None, [addend]), padded=len(stored))
        if filters.is_depthwise:
            self._join(y, x)
        elif x in self:
            needed = math.inf if groups > 1 else 0
            self._join(y, needed=needed)
            self._join(x, padded=stored.shape[1] * filters.groups, needed=needed)
            self._inputs[y] = x

    def _is_view(self, shape: Array | None, y: str) -> bool:
        """To broadcast an Add, onnxruntime reshapes to the stored shape, and then back."""
        sizes = [] if shape is None else shape.ravel().tolist()
        if len(sizes) not in (4, 5) or any(sizes[axis] for axis in (0, 2, 3)):
            return False
        self._blocks &= {*sizes[4:]} or self._blocks
        self.views.add(y)
        return True

    def _join(self, *names: str, padded: int = 0, needed: float = 0) -> None:
        """Note that these tensors are blocked, and have the same channels."""
        found = {self._channels.setdefault(name, _Channels([name])) for name in names}
        *rest, largest = sorted(found, key=lambda channels: len(channels.tensors))
        counts = {padded, *(channels.padded for channels in found)} - {0}
        if len(counts) > 1:
            raise ModelError(f"the tensor {names[0]!r} cannot have {sorted(counts)} channels")
        largest.padded = max(counts, default=0)
        largest.needed = max(needed, *(channels.needed for channels in found))
        for channels in rest:
            largest.tensors += channels.tensors
            self._channels.update(dict.fromkeys(channels.tensors, largest))

    def _need_inputs(self, filters: Filters, x: str) -> None:
        """A convolution's weights are zero for the padding. Real channels come in fours."""
        last = filters.plain(self.block)[:, -self.block :]
        used = int(np.flatnonzero(last.any(axis=(0, 2, 3))).max(initial=0)) // 4 * 4 + 4
        self._join(x, needed=filters.stored.shape[1] - self.block + used)

    def _choose_block(self) -> int:
        """The file does not state it. It is that of the processor on which the file was saved."""
        gaps = [self._channels[name].padded - count for name, count in self._stated]
        blocks = [block for block in sorted(self._blocks) if max(gaps, default=0) < block]
        if not blocks:
            raise UnsupportedError(f"the model's blocks are not of 8 or 16 channels; {ADVICE}")
        blocks = [block for block in blocks if self._has_zero_padding(block)] or blocks
        permuted = [x for x in self.filters.values() if x.stored[0].size > 1]
        if len(blocks) == 1 or not permuted:
            return blocks[0]
        block, usual = block_by_magnitudes(permuted), block_of_host()
        if block != usual:
            reason = "its weights suggest" if block else "onnxruntime would on this processor"
            warnings.warn(
                "onnxruntime laid this model out in blocks of 8 or 16 channels, and the file does "
                f"not say which. Lamella takes {block or usual}, as {reason}; to be sure, {ADVICE}",
                RuntimeWarning,
                stacklevel=1,
            )
        return block or usual

    def _has_zero_padding(self, block: int) -> bool:
        counts = {self._channels[name]: count for name, count in self._stated}
        pairs = ((x, counts.get(self._channels[y], len(x.stored))) for y, x in self.filters.items())
        return not any(x.plain(block)[n:].any() for x, n in pairs if n < len(x.stored))


def survey(graph: GraphProto, constant: Callable[[str], Array | None]) -> Blocking | None:
    return Blocking(graph, constant) if any(x.domain == DOMAIN for x in graph.node) else None


def _unknown_use(node: NodeProto) -> UnsupportedError:
    return UnsupportedError(
        f"node {node.name!r} ({node.op_type}) uses onnxruntime's blocked layout (NCHWc) in a way "
        f"that Lamella does not know; {ADVICE}"
    )
