"""Normalisation and softmax."""

from lamella import layers
from lamella.formats.onnx.writing.draft import Draft, writes
from lamella.formats.onnx.writing.operators.windows import in_nchw
from lamella.formats.onnx.writing.values import Value


@writes(layers.Softmax)
def softmax(draft: Draft, layer: layers.Softmax, x: Value) -> Value:
    return draft.add("LogSoftmax" if layer.log else "Softmax", x, axis=layer.axis)


@writes(layers.Normalization)
def normalization(draft: Draft, layer: layers.Normalization, x: Value, *affine: Value) -> Value:
    axes = sorted(axis - x.rank if axis >= 0 and x.rank else axis for axis in layer.axes)
    trailing = bool(axes) and axes == list(range(-len(axes), 0))
    sizes = tuple(map(x.size, axes))
    # Not every runtime broadcasts the scale and the bias of a LayerNormalization.
    whole = all(
        term.rank == len(axes)
        and all(
            term.size(axis) not in (None, 1) or term.size(axis) == size == 1
            for axis, size in enumerate(sizes)
        )
        and (x.dtype is None or term.dtype == x.dtype)
        for term in affine
    )
    if layer.kind == "standard" and trailing and affine and whole:
        epsilon = float(layer.epsilon)
        return draft.add("LayerNormalization", x, *affine, axis=axes[0], epsilon=epsilon)

    def mean(values: Value) -> Value:
        return draft.add("ReduceMean", values, axes) if axes else values

    y = draft.widen(x)
    y = draft.add("Sub", y, mean(y)) if layer.kind == "standard" else y
    variance = draft.apply("Add", mean(draft.apply("Pow", y, 2)), float(layer.epsilon))
    y = draft.add("Div", y, draft.add("Sqrt", variance))
    for operator, term in zip(("Mul", "Add"), affine, strict=False):
        y = draft.add(operator, y, draft.like(term, y))
    return draft.narrow(y, x)


@writes(layers.BatchNormalization, layers.InstanceNormalization, layers.GroupNormalization)
def per_channel(draft: Draft, layer: layers.BatchNormalization, x: Value, *vectors: Value) -> Value:
    mixed = any(vector.dtype != x.dtype for vector in vectors) and x.dtype is not None
    groups = layer.groups if isinstance(layer, layers.GroupNormalization) else None
    if groups is not None:
        draft.require_opset(21)  # Before it, the scale and the bias had one value a group.

    def write(data: Value) -> Value:
        data = draft.widen(data) if mixed else data
        operands = [draft.like(vector, data) if mixed else vector for vector in vectors]
        name, epsilon = type(layer).__name__, float(layer.epsilon)
        y = draft.add(name, data, *operands, epsilon=epsilon, num_groups=groups)
        y.shape = data.shape
        return draft.narrow(y, x)

    return in_nchw(draft, layer.layout, x, None, write)


@writes(layers.LocalResponseNormalization)
def local_response(draft: Draft, layer: layers.LocalResponseNormalization, x: Value) -> Value:
    alpha, beta, bias = map(float, (layer.alpha, layer.beta, layer.bias))

    def write(x: Value) -> Value:
        if layer.size % 2 and x.rank in (4, None) and min(alpha, beta) > 0:
            return draft.add("LRN", x, size=layer.size, alpha=alpha, beta=beta, bias=bias)
        # onnxruntime has no other LRN, so pool the squares with the channels as a spatial axis.
        rows = draft.add("Reshape", draft.add("Mul", x, x), [0, 0, -1])
        means = draft.add(
            "AveragePool",
            draft.add("Unsqueeze", rows, [1]),
            kernel_shape=[layer.size, 1],
            pads=[(layer.size - 1) // 2, 0, layer.size // 2, 0],
            count_include_pad=1,
        )
        base = draft.apply("Add", draft.apply("Mul", draft.shaped_like(means, x), alpha), bias)
        return draft.add("Div", x, draft.apply("Pow", base, beta))

    return in_nchw(draft, layer.layout, x, None, write)
