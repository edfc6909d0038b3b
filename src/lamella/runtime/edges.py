"""A network's *edges*, its inputs and outputs: as the caller chose them, and where a plan ends."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from lamella.errors import InputError, ModelError
from lamella.graph import Constant, DeclaredShape, DType, Kind, Network, Output
from lamella.graph.extract import extract
from lamella.graph.specialise import Specialised
from lamella.graph.variables import drop_state, with_updates
from lamella.runtime.batching import change_batch
from lamella.runtime.inputs import check_shape
from lamella.runtime.placement import is_view_of_cache
from lamella.runtime.signature import Wanted, declare
from lamella.text import suggestion

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]
OutputForm: TypeAlias = tuple[DType, DeclaredShape] | None


def choose_outputs(network: Network, names: Sequence[str] | None) -> None:
    if names is not None:
        tensors = network.tensors()
        aliases = network.metadata.output_aliases
        tensors = {alias: tensors[x] for alias, x in aliases.items() if x in tensors} | tensors
        declared = {output.name: output for output in network.outputs}
        for output in declared.values():
            network.remove(output)
        for name in dict.fromkeys(names):
            if name not in tensors:
                advice = suggestion(name, tensors, f"its outputs are {list(declared)}")
                raise InputError(f"the model has no tensor {name!r} to return{advice}")
            network.add(declared.get(name) or Output(), tensors[name], name=name)
        drop_state(network, keep=with_updates(network, (tensors[x] for x in names), set()))
    if not network.outputs:
        raise ModelError("the network has no outputs; add one with add_output")
    network.ordered()  # A cycle is an error even where no output depends on it.
    network.remove_unused()


def fix_shapes(network: Network, shapes: Shapes) -> None:
    edges = {edge.name: edge for edge in network.inputs}
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict from the inputs {list(edges)} to their shapes")
    batches = {}
    for given, shape in shapes.items():
        name = given if given in edges else network.metadata.input_aliases.get(given, given)
        if name not in edges:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {list(edges)}")
        shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
        whole = isinstance(shape, list | tuple) and all(
            size is None
            or isinstance(size, str)
            or (isinstance(size, int | np.integer) and size >= 0)
            for size in shape
        )
        if not whole:
            raise InputError(
                f"shapes gives {name!r} the shape {shape!r}; use whole numbers from 0 up, "
                "or None for a size that stays open"
            )
        edge = edges[name]
        declared = edge.shape if edge.shape and len(edge.shape) == len(shape) else shape
        merged = [
            int(size) if not isinstance(size, str | None) else old if old is not None else size
            for size, old in zip(shape, declared, strict=True)
        ]
        fixed = next(iter(edge.shape or ()), None) if network.metadata.format == "tflite" else None
        if isinstance(fixed, int) and len(merged) == len(edge.shape or ()) and merged[0] != fixed:
            batches[edge], merged[0] = int(merged[0] or 0), fixed
        check_shape(edge.spec, merged)
        edge.shape = tuple(merged)
    if batches:
        change_batch(network, batches)


def output_forms(network: Network) -> list[OutputForm]:
    """Each output's type and shape, in which a size is named if it is one of the inputs'."""
    names = {
        id(size): name
        for edge in network.inputs
        for size, name in zip(edge.outputs[0].described.shape, edge.shape or (), strict=False)
    }
    descriptions = [output.sources[0].description for output in network.outputs]
    return [
        (x.dtype, tuple(s if isinstance(s, int) else names.get(id(s)) for s in x.shape))
        if x is not None and x.kind == Kind.TENSOR
        else None
        for x in descriptions
    ]


def split_deferred(found: Specialised[Network]) -> tuple[Network, Wanted]:
    """Move the layers whose shapes depend on data to a second network, and return that.

    The tensors that they read become the first network's outputs, and the second one's inputs.
    """
    network = found.network
    for view in (x for x in network if x not in found.deferred and is_view_of_cache(x)):
        if late := [slot for slot in view.outputs[0].readers if slot.layer in found.deferred]:
            found.deferred.add(clone := network.add(view.clone(), *view.sources))
            clone.outputs[0].description = None
            for reader in late:
                reader.connect(clone.outputs[0])
    deferred = [layer for layer in network.ordered() if layer in found.deferred]
    rest = extract(deferred, [output.sources[0] for output in network.outputs], (Constant,))
    wanted: dict[int, DeclaredShape | None] = {}
    for index, edge in enumerate(rest.network.inputs):
        description, edge.outputs[0].description = edge.outputs[0].described, None
        if description.kind == Kind.TENSOR:
            edge.shape = declare(description.shape)
        elif description.outline is not None:
            edge.shape = description.outline[1]
        if description.value is not None:
            wanted[index] = declare(description.value.ravel().tolist())
    for layer in (*network.outputs, *deferred):
        network.remove(layer)
    for index, slot in enumerate(rest.inputs):
        network.add_output(str(index), slot)
    network.remove_unused()
    return rest.network, wanted
