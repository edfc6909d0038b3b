"""The operators and patterns that are timed: see `Case` for how to read a row."""

import numpy as np

from benchmarks.operators.graphs import Case, boxes, distinct, normal, uniform, weights, whole

_TOKENS = 128, 1280  # Rows of a transformer's activations.
_SIDE = 56, 177  # Of a feature map.
_TRIPS = 300, 3000


def _tokens(n, **more):
    return {"x": normal(n, 768), **more}


def _two(n):
    return _tokens(n, z=normal(n, 768, seed=1))


def _maps(n, **more):
    return {"x": normal(1, 64, n, n), **more}


def _on_tokens(nodes, **more):
    return Case(_TOKENS, nodes, lambda n: _tokens(n, **more))


def _on_maps(nodes, **more):
    return Case(_SIDE, nodes, lambda n: _maps(n, **more))


def _reduction(operator, *axes):
    nodes = f"y = {operator} <keepdims = 0> (x, AXES)"
    return Case((64, 640), nodes, lambda n: {"x": normal(32, n, 256), "AXES": axes})


def _antialias(pixels):
    """From a frame of 16:9. The larger one is 4K."""
    return Case(
        (683, 2160),
        'y = Resize <mode = "linear", antialias = 1> (x, "", "", SIZES)',
        lambda n: {"x": pixels(1, 3, n, n * 16 // 9), "SIZES": [1, 3, 224, 224]},
        rounds=True,
    )


def _recurrent(operator, gates):
    w, r = (weights(gates * 256, width)[None] for width in (128, 256))
    return Case(
        (50, 500),
        f"y = {operator} <hidden_size = 256> (x, W, R, B)",
        lambda n: {"x": normal(n, 1, 128), "W": w, "R": r, "B": weights(1, gates * 512)},
    )


def _mixture(operator, inputs, settings, matrices):
    """Of 32 experts, n tokens choose 4 each."""
    settings += 'k = 4, activation_type = "swiglu", swiglu_fusion = 1'
    return Case(
        (8, 80),
        f"y = com.microsoft.{operator} <{settings}> (x, scores, {inputs})",
        lambda n: {"x": normal(n, 512), "scores": normal(n, 32, seed=1), **matrices()},
    )


def _int4(name, rows, columns):
    values = whole(256, 32, rows, columns // 2).astype(np.uint8)
    return {name: values, f"{name}_SCALES": uniform(32, rows, columns // 32) / 50}


def _loop(kind, body, output="y", start="start"):
    """n trips, in which `body` makes `next` from `state` and the trip's number `i`."""
    return f"""{output} = Loop (n, go, {start}) <body = trip (int64 i, bool on, {kind} state)
        => (bool more, {kind} next) {{ more = Identity(on) {body} }}>"""


def _trips(n, start, **more):
    return {"n": n, "go": True, "start": start, **more}


def _bytes(*shape):
    return whole(256, *shape, dtype=np.uint8)


_ELEMENTWISE = {
    "add": Case(_TOKENS, "y = Add(x, z)", _two),
    "add_small": Case((1, 10), "y = Add(x, z)", _two),
    "relu": _on_maps("y = Relu(x)"),
    "sigmoid": _on_tokens("y = Sigmoid(x)"),
    "tanh": _on_tokens("y = Tanh(x)"),
    "exp": _on_tokens("y = Exp(x)"),
    "gelu": _on_tokens("y = Gelu(x)"),
    "sin": _on_tokens("y = Sin(x)"),
    "pow": Case(_TOKENS, "y = Pow(x, P)", lambda n: {"x": uniform(n, 768), "P": 2.2}),
    "broadcast_channels": _on_maps("y = Mul(x, z)", z=normal(64, 1, 1)),
    "broadcast_outer": Case(
        (300, 949), "y = Sub(x, z)", lambda n: {"x": normal(n, 1, 3), "z": normal(1, n, 3)}
    ),
    "where": Case(_TOKENS, "y = Where(c, x, z)", lambda n: _two(n) | {"c": uniform(n, 768) < 0.5}),
    "cast_float16": _on_tokens("y = Cast <to = 10> (x)"),
    "cast_uint8": Case((224, 708), "y = Cast <to = 1> (x)", lambda n: {"x": _bytes(n, n, 3)}),
    "quantize": _on_tokens("y = QuantizeLinear(x, S, Z)", S=0.03, Z=np.uint8(128))._replace(
        rounds=True
    ),
    "dequantize": Case(
        _TOKENS,
        "y = DequantizeLinear(x, S, Z)",
        lambda n: {"x": _bytes(n, 768), "S": 0.03, "Z": np.uint8(128)},
    ),
    "dynamic_quantize": _on_tokens("y, y1, y2 = DynamicQuantizeLinear(x)")._replace(rounds=True),
}

_REDUCTIONS = {
    "softmax": Case((128, 405), "y = Softmax(x)", lambda n: {"x": normal(12, n, n)}),
    "softmax_channels": _on_maps("y = Softmax <axis = 1> (x)"),
    "log_softmax": Case((1, 10), "y = LogSoftmax(x)", lambda n: {"x": normal(n, 50257)}),
    "layer_norm": _on_tokens("y = LayerNormalization(x, G, B)", G=uniform(768), B=normal(768)),
    "instance_norm": _on_maps("y = InstanceNormalization(x, G, B)", G=uniform(64), B=normal(64)),
    "sum_axis0": _reduction("ReduceSum", 0),
    "sum_axis1": _reduction("ReduceSum", 1),
    "sum_axis2": _reduction("ReduceSum", 2),
    "max_all": _reduction("ReduceMax", 0, 1, 2),
    "mean_outer_axes": _reduction("ReduceMean", 0, 2),
    "argmax": Case((1, 10), "y = ArgMax <axis = 1> (x)", lambda n: {"x": normal(n, 151936)}),
    "argmax_channels": _on_maps("y = ArgMax <axis = 1> (x)"),
    "cumsum": Case((316, 1000), "y = CumSum(x, A)", lambda n: {"x": normal(1, 3, n, n), "A": 2}),
    "cumsum_line": Case(
        (100_000, 1_000_000), "y = CumSum(x, A)", lambda n: {"x": uniform(n), "A": 0}
    ),
    "cumsum_last": _on_tokens("y = CumSum(x, A)", A=1),
    "cumsum_tanh_40": Case(
        (632, 2000),
        "".join(f"s{i} = CumSum(x{i}, A) x{i + 1} = Tanh(s{i}) " for i in range(39))
        + "s = CumSum(x39, A) y = Tanh(s)",
        lambda n: {"x0": uniform(n, n), "A": 1},
    ),
}

_SELECTION = {
    "topk_logits": Case(
        (8, 80), "y, y1 = TopK(x, K)", lambda n: {"x": normal(n, 151936), "K": [50]}
    ),
    "topk_rows": Case(
        (410, 4096), "y, y1 = TopK(x, K)", lambda n: {"x": normal(n, 4096), "K": [20]}
    ),
    "topk_sort": Case(
        (10_000, 100_000), "y, y1 = TopK(x, K)", lambda n: {"x": normal(n), "K": [n]}
    ),
    "nms_classes": Case(
        (8400, 84_000),
        "y = NonMaxSuppression(b, s, CAP, IOU, LEAST)",
        lambda n: (
            {"b": boxes(n, 640)[None], "s": uniform(1, 80, n) ** 16}
            | {"CAP": [100], "IOU": [0.5], "LEAST": [0.25]}
        ),
    ),
    "nms_uncapped": Case(
        (1000, 10_000),
        "y = NonMaxSuppression(b, s, CAP, IOU)",
        lambda n: {"b": boxes(n, 640)[None], "s": uniform(1, 1, n), "CAP": [2**62], "IOU": [0.5]},
    ),
    "nonzero": Case(_TOKENS, "y = NonZero(c)", lambda n: {"c": uniform(n, 768) < 0.1}),
    "compress": Case(
        (8400, 84_000),
        "y = Compress <axis = 0> (x, c)",
        lambda n: {"x": normal(n, 84), "c": uniform(n) < 0.3},
    ),
    "boolean_mask": _on_tokens(
        "c = Greater(x, T) i = NonZero(c) t = Transpose(i) y = GatherND(x, t)", T=1.0
    ),
    "unique": Case((10_000, 100_000), "y, y1, y2, y3 = Unique(x)", lambda n: {"x": whole(n, n)}),
}

_MOVES = {
    "transpose": Case((1295, 4096), "y = Transpose(x)", lambda n: {"x": normal(n, n)}),
    "transpose_heads": Case(
        _TOKENS, "y = Transpose <perm = [1, 0, 2]> (x)", lambda n: {"x": normal(n, 12, 64)}
    ),
    "transpose_picture": Case(
        (224, 708), "y = Transpose <perm = [2, 0, 1]> (x)", lambda n: {"x": normal(n, n, 3)}
    ),
    "gather": Case(
        _TOKENS, "y = Gather(W, i)", lambda n: {"W": uniform(8000, 768), "i": whole(8000, n)}
    ),
    "gather_elements": Case(
        _TOKENS, "y = GatherElements <axis = 1> (x, i)", lambda n: _tokens(n, i=whole(768, n, 768))
    ),
    "gather_nd": Case(
        (5000, 50_000),
        "y = GatherND(x, i)",
        lambda n: {"x": normal(128, 128, 32), "i": whole(128, n, 2)},
    ),
    "scatter_nd": Case(
        (2000, 20_000),
        "y = ScatterND(x, i, u)",
        lambda n: {"x": normal(n, 64), "i": distinct(n, n // 4)[:, None], "u": normal(n // 4, 64)},
    ),
    "scatter_add": Case(
        (2000, 20_000),
        'y = ScatterElements <reduction = "add"> (x, i, u)',
        lambda n: {"x": normal(500, 64), "i": whole(500, n, 1).repeat(64, 1), "u": normal(n, 64)},
    ),
    "concat": Case(_TOKENS, "y = Concat <axis = 1> (x, z)", _two),
    "split": _on_tokens("y, y1, y2 = Split <axis = 1, num_outputs = 3> (x)"),
    "slice": _on_maps(
        "y = Slice(x, FROM, TO, AXES, BY)", FROM=[1, 1], TO=[999, 999], AXES=[2, 3], BY=[2, 2]
    ),
    "pad": _on_maps("y = Pad(x, P)", P=[0, 0, 1, 1] * 2),
    "pad_reflect": _on_maps('y = Pad <mode = "reflect"> (x, P)', P=[0, 0, 3, 3] * 2),
    "tile": _on_tokens("y = Tile(x, R)", R=[2, 3]),
    "depth_to_space": _on_maps('y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)'),
    "one_hot": Case(
        _TOKENS,
        "y = OneHot(i, DEPTH, V)",
        lambda n: {"i": whole(1000, n), "DEPTH": 1000, "V": [0.0, 1.0]},
    ),
}

_PRODUCTS = {
    "matmul": _on_tokens("y = MatMul(x, W)", W=weights(768, 768)),
    "matmul_inputs": Case(
        (238, 512), "y = MatMul(x, z)", lambda n: {"x": normal(n, n), "z": weights(n, n)}
    ),
    "matmul_transposed": Case(
        (10_000, 100_000),
        "t = Transpose(z) y = MatMul(x, t)",
        lambda n: {"x": normal(1, 384), "z": uniform(n, 384)},
    ),
    "matmul_float64": Case(
        (238, 512),
        "y = MatMul(x, z)",
        lambda n: {"x": np.float64(normal(n, n)), "z": np.float64(weights(n, n))},
    ),
    "matmul_int64": Case(
        (238, 512),
        "y = MatMul(x, z)",
        lambda n: {"x": whole(10**6, n, n), "z": whole(10**6, n, n, seed=1)},
    ),
    "einsum": Case(
        (128, 405),
        'y = Einsum <equation = "qhd,khd->hqk"> (q, k)',
        lambda n: {"q": normal(n, 12, 64), "k": normal(n, 12, 64, seed=1)},
    ),
    "moe": _mixture(
        "MoE",
        'UP, "", DOWN',
        "",
        lambda: {"UP": weights(32, 512, 512), "DOWN": weights(32, 512, 256)},
    ),
    "moe_int4": _mixture(
        "QMoE",
        'UP, UP_SCALES, "", DOWN, DOWN_SCALES',
        "expert_weight_bits = 4, block_size = 32, ",
        lambda: _int4("UP", 512, 512) | _int4("DOWN", 512, 256),
    ),
    "conv": _on_maps("y = Conv <pads = [1, 1, 1, 1]> (x, W)", W=weights(64, 64, 3, 3)),
    "conv_depthwise": _on_maps(
        "y = Conv <pads = [1, 1, 1, 1], group = 64> (x, W)", W=weights(64, 1, 3, 3)
    ),
    "conv_transpose": _on_maps(
        "y = ConvTranspose <strides = [2, 2]> (x, W)", W=weights(64, 32, 2, 2)
    ),
    "deform_conv": Case(
        (61, 192),
        "y = DeformConv <pads = [1, 1, 1, 1]> (x, W, offsets)",
        lambda n: _maps(n, W=weights(64, 64, 3, 3), offsets=normal(1, 18, n, n)),
    ),
    "lstm": _recurrent("LSTM", gates=4),
    "gru": _recurrent("GRU", gates=3),
    "dft": Case((32, 320), "y = DFT(x)", lambda n: {"x": normal(n, 1024, 2)}),
    "stft": Case(
        (16_000, 160_000),
        "y = STFT(x, STEP, WINDOW)",
        lambda n: {"x": normal(1, n, 1), "STEP": 160, "WINDOW": np.float32(np.hanning(400))},
    ),
}

_PICTURES = {
    "max_pool": _on_maps("y = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (x)"),
    "max_pool_one_channel": Case(
        (720, 2277),
        "y = MaxPool <kernel_shape = [9, 9], pads = [4, 4, 4, 4]> (x)",
        lambda n: {"x": normal(1, 1, n, n * 16 // 9)},
    ),
    "max_unpool": Case(
        (324, 1024),
        """p, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (p, i)""",
        lambda n: {"x": uniform(1, 32, n, n)},
    ),
    "average_pool": _on_maps("y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)"),
    "global_average_pool": _on_maps("y = GlobalAveragePool(x)"),
    "col2im": Case(
        _SIDE,
        "y = Col2Im <pads = [1, 1, 1, 1]> (x, SIDES, BLOCK)",
        lambda n: {"x": normal(1, 32 * 9, n * n), "SIDES": [n, n], "BLOCK": [3, 3]},
    ),
    "resize_nearest": _on_maps('y = Resize(x, "", S)', S=[1.0, 1, 2, 2]),
    "resize_linear": _on_maps('y = Resize <mode = "linear"> (x, "", S)', S=[1.0, 1, 2, 2]),
    "resize_antialias": _antialias(uniform),
    "resize_antialias_uint8": _antialias(_bytes),
    "resize_new_scales": Case(
        (128, 405),
        'y = Resize <mode = "linear"> (x, "", scales)',
        lambda n: {
            "x": uniform(1, 3, n, n),
            # Not near 1: where the shape stays the same, onnxruntime ignores the scales.
            "scales": 1 + (0.1 + uniform(50_000, 1)) * np.float32([0, 0, 1, 1]),
        },
        fresh="scales",
    ),
    "grid_sample": Case(
        _SIDE, "y = GridSample(x, grid)", lambda n: _maps(n, grid=uniform(1, n, n, 2) * 2 - 1)
    ),
    "roi_align": Case(
        (100, 1000),
        "y = RoiAlign <output_height = 7, output_width = 7, sampling_ratio = 2> (x, b, i)",
        lambda n: {"x": uniform(1, 256, 200, 200), "b": boxes(n, 200), "i": whole(1, n)},
    ),
}

_CONTROL = {
    "loop_counter": Case(
        _TRIPS, _loop("int64", "next = Add(state, i)"), lambda n: _trips(n, start=0)
    ),
    "loop_slice": Case(
        _TRIPS,
        _loop(
            "float[1, 256]",
            """from = Unsqueeze(i, ZERO) to = Add(from, ONE)
            row = Slice(x, from, to, ZERO) next = Add(state, row)""",
        ),
        lambda n: _trips(n, normal(1, 256), x=normal(n, 256), ZERO=[0], ONE=[1]),
    ),
    "loop_concat": Case(
        _TRIPS,
        _loop(
            "float[?, 64]",
            "one = Gather <axis = 0> (x, i) next = Concat <axis = 0> (state, one)",
        ),
        lambda n: _trips(n, normal(1, 64), x=normal(n, 1, 64)),
    ),
    "loop_sequence": Case(
        _TRIPS,
        "empty = SequenceEmpty() "
        + _loop(
            "seq(float[64])",
            "row = Gather(x, i) new = Tanh(row) next = SequenceInsert(state, new)",
            output="rows",
            start="empty",
        )
        + " y = ConcatFromSequence <axis = 0, new_axis = 1> (rows)",
        lambda n: {"n": n, "go": True, "x": normal(n, 64)},
    ),
    "sequence_split": _on_tokens(
        """parts = SplitToSequence(x, ROWS) fewer = SequenceErase(parts)
        y = ConcatFromSequence <axis = 1> (fewer)""",
        ROWS=8,
    ),
    "if": Case(
        (16, 160),
        """most = ReduceMax <keepdims = 0> (x) c = Greater(most, T)
        y = If (c) <then_branch = yes () => (float[?, 768] a) { a = Div(x, most) },
                    else_branch = no () => (float[?, 768] b) { b = Relu(x) }>""",
        lambda n: _tokens(n, T=1.0),
    ),
    "scan": Case(
        _TRIPS,
        """y, y1 = Scan (start, x) <num_scan_inputs = 1, body = step
            (float[1, 64] state, float[1, 64] row) => (float[1, 64] next, float[1, 64] out) {
            mixed = MatMul(state, W) sum = Add(mixed, row) next = Tanh(sum) out = Identity(next)
        }>""",
        lambda n: {"start": normal(1, 64), "x": normal(n, 1, 64), "W": weights(64, 64)},
    ),
}


def _forest(trees=100, depth=8, columns=30):
    """A regressor of complete trees, in each of which node i has children 2i + 1 and 2i + 2."""
    inner, count = 2**depth - 1, 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * count), count)
    leaf = node >= inner
    return {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": whole(columns, len(node)),
        "nodes_values": normal(len(node)) / 2,
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2),
        "target_treeids": tree[leaf],
        "target_nodeids": node[leaf],
        "target_ids": 0 * node[leaf],
        "target_weights": normal(leaf.sum()),
    }


_TREES = {
    "tree_ensemble": Case(
        (100, 1000),
        "y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1> (x)",
        lambda n: {"x": normal(n, 30)},
        attributes=_forest,
    )
}

GROUPS = {
    "elementwise": _ELEMENTWISE,
    "reductions": _REDUCTIONS,
    "selection": _SELECTION | _TREES,
    "moves": _MOVES,
    "products": _PRODUCTS,
    "pictures": _PICTURES,
    "control": _CONTROL,
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
