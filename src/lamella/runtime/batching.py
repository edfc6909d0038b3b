"""Another batch size for a TFLite model, whose converter has fixed one."""

from collections.abc import Mapping, Sequence

import numpy as np

from lamella import layers
from lamella.errors import InputError, ModelError
from lamella.formats.construction import Builder, Operand
from lamella.graph import Input, Kind, Network, Origin, Output, OutputSlot, TensorDescription
from lamella.graph.validation import describe_by_guessing
from lamella.graph.variables import drop_state
from lamella.sizes import hint, product

_Described = Mapping[OutputSlot, TensorDescription]
_Tensors = dict[OutputSlot, OutputSlot]


def change_batch(network: Network, batches: Mapping[Input, int]) -> None:
    """Give these inputs' first axes new sizes.

    The layers take the whole batch where they can, as in LiteRT. Where the file has a batch of 1 in
    its constants too, the network becomes a loop over the samples.
    """
    if any(isinstance(layer, layers.StandIn) for layer in network):
        _declare(network, batches)
        return  # Compiling reports those.
    body, before = network.copy(), describe_by_guessing(network, {})
    had_one = all(edge.shape and edge.shape[0] == 1 for edge in batches)
    _declare(network, batches)
    reason = "its layers have the file's size in their constants"
    try:
        after = describe_by_guessing(network, {})
        if before and after and not _loses_batch(network, before, after):
            return
    except (ModelError, InputError) as error:
        reason = str(error)
    sizes = set(batches.values())
    if not had_one or len(sizes) > 1 or 0 in sizes:
        wanted = {edge.name: size for edge, size in batches.items()}
        raise InputError(
            f"the model cannot take the batch sizes {wanted}: {reason}; give all of its batched "
            "inputs the same size, or convert it again with that batch or an open one"
        )
    _loop_over_samples(network, body, batches, sizes.pop())


def _declare(network: Network, batches: Mapping[Input, int]) -> None:
    for edge, size in batches.items():
        edge.shape = (size, *(edge.shape or ())[1:])
    for output in network.outputs:
        output.shape = None if output.shape is None else (None,) * len(output.shape)


def _loses_batch(network: Network, before: _Described, after: _Described) -> bool:
    """Whether a layer would mix the samples or drop some, as a Reshape to [1, -1] does."""

    def changes(slot: OutputSlot) -> bool:
        return hint(product(before[slot].shape)) != hint(product(after[slot].shape))

    # An unrolled LSTM slices its steps, but the last slice takes all that are left.
    for layer in (x for x in network if "LSTM" not in x.origins[0].type):
        if isinstance(layer, layers.Reshape | layers.Slice | layers.Gather | layers.GatherND):
            x, y = layer.sources[0], layer.outputs[0]
            first = [hint(size) for sizes in (before, after) for size in sizes[y].shape[:1]]
            stuck = first == [1, 1] if isinstance(layer, layers.Reshape) else not changes(y)
            if changes(x) and stuck and after[y].kind == Kind.TENSOR:
                return True
    return False


def _loop_over_samples(
    network: Network, single: Network, batches: Mapping[Input, int], count: int
) -> None:
    """Make `network` run `single` on each sample, and join the results along their first axes.

    Each variable gains a first axis, along which every sample has a value of its own.
    """
    build, edges = Builder(network, Origin("batch", "Loop")), network.inputs
    inputs = [edge.outputs[0] for edge in edges]

    def sample(into: Builder, given: Sequence[OutputSlot], place: Operand) -> _Tensors:
        own = [
            into.add(layers.Gather(), x, place) if edge in batches else x
            for edge, x in zip(edges, given, strict=False)
        ]
        return _copy(single, into.network, own)

    first, states = sample(build, inputs, [0]), dict[str, OutputSlot]()
    drop_state(network)
    for read in (x for x in single if isinstance(x, layers.Variable)):
        shape = None if read.shape is None else (count, *read.shape)
        initial = first[_before_state(read.sources[0])]
        stack = build.add(layers.Expand(), initial, build.join(count, build.shape(initial)))
        states[read.variable] = build.add(layers.Variable(read.variable, shape, read.dtype), stack)

    body, (trip, proceed, *given) = build.body(2 + len(inputs) + len(states))
    tensors = sample(body, given, body.add(layers.Unsqueeze(), trip, [0]))
    stacks = dict(zip(states, given[len(inputs) :], strict=True))
    for read in (x for x in body.network if isinstance(x, layers.Variable)):
        read.inputs[0].connect(body.add(layers.Gather(), stacks[read.variable], trip))
    writes = [x for x in single if isinstance(x, layers.Assign)]
    loop = layers.Loop(
        body.close([proceed, *(tensors[y.sources[0]] for y in (*single.outputs, *writes))])
    )
    drop_state(body.network)
    results = build.add_many(loop, count, np.True_, *inputs, *states.values())
    for write, stack in zip(writes, results[len(single.outputs) :], strict=True):
        build.add(layers.Assign(write.variable), stack)
    for output, stack in zip(network.outputs, results, strict=False):
        joined = build.reshape(stack, build.volume(stack, 0, 2), build.shape(stack, 2))
        output.inputs[0].connect(joined)
    network.remove_unused()


def _copy(source: Network, into: Network, given: Sequence[OutputSlot]) -> _Tensors:
    tensors = {edge.outputs[0]: x for edge, x in zip(source.inputs, given, strict=True)}
    for layer in source.ordered():
        if not isinstance(layer, Input | Output):
            clone = into.add_clone(layer, [tensors[x] for x in layer.sources])
            tensors.update(zip(layer.outputs, clone.outputs, strict=True))
    return tensors


def _before_state(x: OutputSlot) -> OutputSlot:
    return _before_state(x.layer.sources[0]) if x.layer.is_stateful else x
