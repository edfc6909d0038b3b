"""MatMul as a contraction."""

from collections.abc import Sequence

from lamella.backends.cpu.kernels.contraction import Contraction, Span, contract
from lamella.backends.cpu.kernels.epilogue import Epilogue
from lamella.backends.cpu.kernels.formula import contiguous
from lamella.backends.cpu.schedule import Schedule
from lamella.backends.strided.fusion import Fusion
from lamella.backends.strided.views import View
from lamella.sizes import same


def multiply(
    schedule: Schedule, inputs: Sequence[View], fusion: Fusion, name: str = "matmul"
) -> View:
    a, b, *bias = inputs
    order: list[int | None] = [*range(len(fusion.shape))]
    if b.rank == 1:
        b = b.split(0, b.shape[0], 1)
        order.append(None)
    if a.rank == 1:
        a = a.split(0, 1, a.shape[0])
        order.insert(len(order) - 1, None)
    epilogue = Epilogue(fusion, order, bias[0] if bias else None)
    leading = [axis.extent for axis in epilogue.rows]
    a = contiguous(schedule, a).broadcast((*leading, a.shape[-1]))

    # The last axes along which the weights repeat are more rows, and only the others are a batch.
    b = b.broadcast((*[1] * (len(order) - b.rank), *b.shape))
    batch = max((n + 1 for n, size in enumerate(b.shape[:-2]) if not same(size, 1)), default=0)
    weights = b.permuted([*range(batch), b.rank - 2, b.rank - 1]).split(batch, 1, b.shape[-2])
    spans = list(map(Span, a.shape, a.strides))
    problem = Contraction(a, weights, rows=spans[batch:-1], depth=spans[-1:], batch=spans[:batch])
    contract(schedule, name, problem, epilogue)
    return epilogue.output
