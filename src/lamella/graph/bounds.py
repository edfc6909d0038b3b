"""Holding a whole network to the limits, whichever way it was made."""

from lamella import limits
from lamella.errors import ModelError
from lamella.graph.network import Network, bodies_of
from lamella.graph.terminals import Constant


def check_network(network: Network) -> None:
    """Refuse too many layers, too much nesting, and weights that are too large."""
    budget = limits.current()
    count, weights, pending = 0, {}, [(network, 0)]
    while pending:
        network, depth = pending.pop()
        count += len(network)
        budget.check("layers", count, "the model has at least {} layers")
        budget.check("nesting", depth, "branches and loops are nested {} deep or more")
        for layer in network:
            pending += ((body, depth + 1) for body in bodies_of(layer).values())
            if isinstance(layer, Constant):
                try:
                    budget.check_tensor(layer.value.shape, layer.value.itemsize)
                except ModelError as error:
                    raise ModelError(f"{layer.label}: {error}") from None
                weights[id(layer.value)] = layer.value.nbytes
    budget.check("memory_bytes", sum(weights.values()), "the model's weights need {} bytes")
