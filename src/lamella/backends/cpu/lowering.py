"""Which generator writes each layer's kernel."""

from collections.abc import Iterator, Sequence
from functools import partial

from lamella import layers
from lamella.backends import Precision
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.values import BF16, F16, F32, F64, I32
from lamella.backends.cpu.complex_pairs import PARTS
from lamella.backends.cpu.kernels.attention import attend
from lamella.backends.cpu.kernels.attention.rewrites import adapt_attention
from lamella.backends.cpu.kernels.cache_update import write_entries
from lamella.backends.cpu.kernels.convolution import FEW_CHANNELS, convolve
from lamella.backends.cpu.kernels.extremes import is_one_of_both, row_extremes
from lamella.backends.cpu.kernels.formula import arranged, assign
from lamella.backends.cpu.kernels.gemm.blocks import multiply_blocks
from lamella.backends.cpu.kernels.gemm.tied import table_in_panels
from lamella.backends.cpu.kernels.matmul import multiply
from lamella.backends.cpu.kernels.operators import generator_for
from lamella.backends.cpu.kernels.recurrent import recur
from lamella.backends.cpu.kernels.scatter import apply_updates, scatter_into_nothing
from lamella.backends.cpu.kernels.sliding import pool
from lamella.backends.cpu.kernels.softmax import has_long_rows, softmax
from lamella.backends.cpu.microkernels.fma import fits_fp16
from lamella.backends.cpu.storage import storable_in_16_bits
from lamella.backends.generating.attention import attend_unfused
from lamella.backends.generating.fusion import Epilogue, Role
from lamella.backends.generating.lowering import Lowering
from lamella.backends.generating.scatter import scatter
from lamella.backends.generating.views import View
from lamella.formula.expression import Axis, Expression, Tensor
from lamella.graph import Constant, DType, Layer, Network, OutputSlot, constant_value
from lamella.optimizer.float16 import widens_weights
from lamella.optimizer.tied import LEAST_TABLE, tables_of
from lamella.sizes import hint, product


class CpuLowering(Lowering[CpuBuilder]):
    def __init__(self, builder: CpuBuilder, network: Network) -> None:
        super().__init__(builder, network)
        adapt_attention(network)
        self._edges = (
            [x.outputs[0] for x in network.inputs],
            [x.sources[0] for x in network.outputs],
        )
        self._extremes: dict[OutputSlot, dict[str, View]] = {}
        self._images: dict[tuple[OutputSlot, int], View] = {}  # By the axis of their channels.
        self._tables = {x.outputs[0]: x for x in tables_of(network)}  # Those not yet read.
        self._tied: dict[OutputSlot, Tensor | None] = {}
        self.least_channels, precision = builder.target.lanes, builder.settings.precision
        if precision == Precision.FP16:
            self.narrow_type = F16
        elif precision == Precision.BF16 and builder.target.multiplies_bf16:
            self.narrow_type = BF16

    def role_of(self, layer: Layer) -> Role:
        if isinstance(layer, layers.Softmax) and has_long_rows(layer):
            return Role.ROOT
        is_opaque = isinstance(layer, layers.CacheUpdate) or is_one_of_both(layer)
        role = Role.OPAQUE if is_opaque or generator_for(layer) else super().role_of(layer)
        if role == Role.POINTWISE and _has_complex_numbers(layer):
            return Role.GATHERING  # Only `assign` splits them into parts, so it is no epilogue.
        return role

    def narrowable(self) -> set[OutputSlot]:
        return storable_in_16_bits(self.network)

    def has_pooling_kernel(self, layer: layers.Pooling) -> bool:
        source = layer.sources[0]
        if isinstance(source.layer, layers.Dequantize):
            return False  # As a formula, it reads the quantised values.
        return source.described.dtype == F32 or source.described.dtype.itemsize <= 2

    def weights(self, layer: Constant) -> View:
        view, dtype = super().weights(layer), self._type_of(layer)
        return (
            view if dtype == view.dtype else arranged(self.builder, view, range(view.rank), dtype)
        )

    def _type_of(self, layer: Constant) -> DType:
        # Products pack their own weights. Tables of embeddings are the other large ones.
        table = all(isinstance(slot.layer, layers.Gather) for slot in layer.outputs[0].readers)
        large = layer.value.dtype == F32 and layer.value.size >= LEAST_TABLE
        table = table and layer.outputs[0] not in self._angles
        narrow = self.narrow_type is F16 and table and large and fits_fp16(layer.value)
        return F16 if narrow else layer.value.dtype

    def _tensor(self, slot: OutputSlot) -> Tensor:
        if table := self._tables.pop(slot, None):
            self._tied[slot] = next(filter(None, self._in_heads(table)), None)
        return self._tied.get(slot) or super()._tensor(slot)

    def _in_heads(self, table: Constant) -> Iterator[Tensor | None]:
        """The table as it lies in the packed weights of each product that may be tied to it."""
        for head in (x for x in self.network if isinstance(x, layers.MatMul)):
            a, b = head.sources[:2]
            b = b.layer.sources[0] if widens_weights(b.layer) else b
            matrix, flipped = constant_value(b), b.layer is not table
            rows = table.value if flipped else table.value.T
            if matrix is None or matrix.T.shape != rows.shape or (matrix[:, 0] != rows[0]).any():
                continue
            m = product(a.described.shape[:-1])
            with self._precision_of(head):
                found = table_in_panels(self.builder, rows, self._type_of(table), self._view(b), m)
            yield found if flipped or found is None else _transposed(found)

    def assign(self, name: str, target: View, axes: Sequence[Axis], value: Expression) -> None:
        assign(self.builder, name, target, axes, value)

    def arranged(self, source: View, order: Sequence[int]) -> View:
        return arranged(self.builder, source, order)

    def root(self, layer: Layer, inputs: Sequence[View], epilogue: Epilogue) -> View:
        if isinstance(layer, layers.Convolution | layers.MatMul) and _is_short_integer(inputs[0]):
            inputs = [arranged(self.builder, x, x.order, I32) for x in inputs]
        if isinstance(layer, layers.Convolution | layers.QuantizedConvolution):
            x = self._shared_image(layer, inputs[0])
            return convolve(self.builder, layer, [x, *inputs[1:]], epilogue)
        if isinstance(layer, layers.Pooling):
            return pool(self.builder, layer, inputs, epilogue)
        if isinstance(layer, layers.Softmax):
            return softmax(self.builder, layer, inputs[0], epilogue)
        if isinstance(layer, layers.BlockMatMul):
            return multiply_blocks(self.builder, layer, inputs, epilogue)
        return multiply(self.builder, inputs, epilogue)

    def _shared_image(
        self, layer: layers.Convolution | layers.QuantizedConvolution, x: View
    ) -> View:
        """Convolutions that need one image with its channels last share the copy."""
        order = layer.channels_last(x.rank)
        key, channels = (layer.sources[0], order[-1]), hint(x.shape[order[-1]])
        if layer.groups != 1 or channels < FEW_CHANNELS or x.is_contiguous(key[1]):
            return x
        if key not in self._images:
            self._images[key] = self.arranged(x, order)
        return self._images[key]

    def opaque(self, layer: Layer, inputs: Sequence[View]) -> list[View]:
        if generator := generator_for(layer):
            return list(generator(self.builder, layer, inputs))
        if isinstance(layer, layers.Attention) and inputs[0].dtype == F64:
            return [attend_unfused(layer, inputs, self.assign, self._multiply, F64, F64)]
        if isinstance(layer, layers.Attention):
            return [attend(self.builder, layer, inputs, self.stored_type(layer.outputs[0]))]
        if isinstance(layer, layers.Scatter) and product(inputs[0].shape) == 0:
            return [scatter_into_nothing(self.builder, layer, inputs)]
        if isinstance(layer, layers.Scatter):
            update = partial(apply_updates, self.builder)
            into = self._in_place(layer, inputs[0])
            return [scatter(layer, inputs, self.assign, update, has_float64=True, into=into)]
        if isinstance(layer, layers.CacheUpdate):
            return [self._update_cache(layer, inputs)]
        if isinstance(layer, layers.Reduce):
            if (source := layer.sources[0]) not in self._extremes:
                self._extremes[source] = row_extremes(self.builder, inputs[0])
            return [self._extremes[source][layer.operation]]
        assert isinstance(layer, layers.Recurrent)
        return recur(self.builder, layer, inputs)

    def _update_cache(self, layer: layers.CacheUpdate, inputs: Sequence[View]) -> View:
        output, axis = layer.outputs[0].described, layer.axes(inputs[0].rank)[0]
        target = self._in_place(layer, inputs[0]) if axis == 0 else None
        if target is None:
            target = View.dense(output.shape, output.dtype)
            self._copy(inputs[0], target.sliced(axis, 0, inputs[0].shape[axis]))
        write_entries(self.builder, layer, inputs, target)
        return target

    def _in_place(self, layer: Layer, data: View) -> View | None:
        """If the layer is in a chain from a donated input to its output: a view of that output."""
        (inputs, outputs), result = self._edges, layer.outputs[0].described
        for start, end in self.builder.settings.donated:
            chain = [outputs[end].layer]
            while isinstance(chain[-1], layers.Scatter) and chain[-1].sources[0].reader_count == 1:
                if not isinstance(before := chain[-1].sources[0].layer, layers.Scatter):
                    break
                chain.append(before)
            if layer in chain and chain[-1].sources[0] is inputs[start]:
                self.builder.in_place[end] = start
                return View.dense(result.shape, result.dtype) if layer is chain[-1] else data
        return None

    def _multiply(self, name: str, inputs: Sequence[View], epilogue: Epilogue) -> View:
        return multiply(self.builder, inputs, epilogue, name)


def _has_complex_numbers(layer: Layer) -> bool:
    return any(slot.described.dtype in PARTS for slot in (*layer.sources, *layer.outputs))


def _transposed(x: Tensor) -> Tensor:
    return Tensor(x.shape[::-1], x.dtype, lambda i: x[i[::-1]])


def _is_short_integer(x: View) -> bool:
    """Whether products of such elements are computed in int32, and then wrapped."""
    return x.dtype.kind in "iu" and x.dtype.itemsize < 4
