"""Writing small TFLite models with LiteRT's schema classes, and running them on LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import lamella
from tests.support.agreement import assert_same


def made(cls, **fields):
    instance = cls()
    for name, value in fields.items():
        assert hasattr(instance, name), name
        setattr(instance, name, value)
    return instance


def options(kind, **fields):
    return made(getattr(schema, f"{kind}OptionsT"), **fields)


class Model:
    """Tensors are numbers. An array among an operator's inputs becomes a constant."""

    def __init__(self, parent=None):
        self.root = parent.root if parent else made(schema.ModelT, version=3)
        if parent is None:
            self.root.buffers, self.root.subgraphs = [schema.BufferT()], []
            self.root.operatorCodes = []
        self.graph = made(schema.SubGraphT, tensors=[], inputs=[], outputs=[], operators=[])
        self.index = len(self.root.subgraphs)
        self.root.subgraphs.append(self.graph)

    def tensor(self, shape=(), dtype="float32", scale=None, zero=0, axis=0, **fields):
        tensor = made(
            schema.TensorT,
            name=f"t{len(self.graph.tensors)}",
            shape=[1 if size is None else size for size in shape],
            shapeSignature=[-1 if size is None else size for size in shape],
            type=getattr(schema.TensorType, str(dtype).upper()),
            **fields,
        )
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization = made(
                schema.QuantizationParametersT,
                scale=scales,
                zeroPoint=np.full(len(scales), zero, np.int64),
                quantizedDimension=axis,
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *arguments, **fields):
        self.graph.inputs.append(self.tensor(*arguments, **fields))
        return self.graph.inputs[-1]

    def constant(self, value, shape=None, dtype=None, **fields):
        value = np.asarray(value)
        self.root.buffers.append(made(schema.BufferT, data=np.frombuffer(value.tobytes(), "uint8")))
        shape = value.shape if shape is None else shape
        return self.tensor(shape, dtype or value.dtype, buffer=len(self.root.buffers) - 1, **fields)

    def add(self, name, inputs, outputs, settings=None):
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = made(
            schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=min(number, 127)
        )
        code.version = 1 + (name == "BROADCAST_TO")  # LiteRT has dropped its first.
        operator = made(
            schema.OperatorT,
            opcodeIndex=len(self.root.operatorCodes),
            inputs=[x if type(x) is int else self.constant(x) for x in inputs],
            outputs=list(np.atleast_1d(outputs)),
        )
        if number == schema.BuiltinOperator.CUSTOM:
            code.customCode = name
            operator.customOptions = np.frombuffer(settings or b"", np.uint8)
        elif settings is not None:
            kind = type(settings).__name__[:-1]
            if hasattr(schema.BuiltinOptions, kind):
                operator.builtinOptions = settings
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            else:
                operator.builtinOptions2 = settings
                operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind)
        self.root.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs

    def finish(self, *outputs):
        self.graph.outputs = list(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.root.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def litert(content, arrays, delegates=False):
    """LiteRT's outputs. Only its XNNPACK delegate knows MediaPipe's operators."""
    kernels = OpResolverType.AUTO if delegates else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(
        model_content=content, num_threads=1, experimental_op_resolver_type=kernels
    )
    inputs = [edge["index"] for edge in interpreter.get_input_details()]
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return [
        np.asarray(interpreter.get_tensor(y["index"])) for y in interpreter.get_output_details()
    ]


def assert_agrees(
    content, *feeds, steps=0, tolerance=2e-5, delegates=False, backends=("reference",)
):
    """Each feed is a list of arrays. Integers may differ by `steps`."""
    engine = lamella.compile(content, backends=list(backends))
    for arrays in feeds:
        found = engine.run({spec.name: x for spec, x in zip(engine.inputs, arrays, strict=True)})
        for actual, expected in zip(
            found.values(), litert(content, arrays, delegates), strict=True
        ):
            if steps:
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                assert expected.std() > 3 * steps, "the case must not saturate"
                assert np.abs(actual.astype(int) - expected).max() <= steps
            else:
                assert_same(actual, expected, tolerance)
    return engine
