"""Small TFLite models from operator names and typed tensors, and LiteRT as their oracle.

x = tensor(np.int8, [1, 8, 8, 3], scale=0.1, zero_point=3)
y = op("CONV_2D", [x, const(weights, scale=scales), None], tensor(np.int8, [], 0.2), stride_w=1, stride_h=1)
data = build([x], [y])
compare(data, [random_like(x, rng)], rounding="reference")

LiteRT works out the shapes of results, so `[]` will do for most. An `ml_dtypes.int4` constant is written as INT4.
"""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import strop
from strop.formats import tflite
from strop.ir import Graph, Node, Quantization, TensorType, Value, Variable

DEVICES = ("reference", "native")
RESOLVERS = {
    "reference": OpResolverType.BUILTIN_REF,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "default": OpResolverType.AUTO,
}


def tensor(dtype, shape=(), scale=None, zero_point=0, axis=0, block_size=0, name=""):
    quantization = None if scale is None else Quantization(scale, zero_point, axis, block_size)
    return Value(TensorType(dtype, shape, quantization), name)


def const(data, dtype=None, **quantization):
    """Python integers become int32, and Python floats float32."""
    array = np.asarray(data, dtype)
    if dtype is None and not hasattr(data, "dtype"):
        array = array.astype({"i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype))
    value = tensor(array.dtype, array.shape, **quantization)
    value.data = array
    return value


def op(operator, inputs, outputs, variables=(), **options):
    """`outputs`, a tensor or a list of them, as the results of an operator. Arrays and lists become constants.

    `variables` are the positions of the inputs that are state; `intermediates` is a list of `TensorType`s.
    """
    inputs = [x if x is None or isinstance(x, Value) else const(x) for x in inputs]
    for position in variables:
        inputs[position].data = np.zeros(inputs[position].shape, inputs[position].dtype)
        options.setdefault("variables", {})[position] = Variable("", inputs[position].data)
    results = [outputs] if isinstance(outputs, Value) else list(outputs)
    Node(operator if operator.startswith("circle.") else f"tflite.{operator}", inputs, results, options)
    return outputs


def graph(inputs, outputs, first=()):
    """The nodes `first`, then those that the outputs need."""
    nodes = {}

    def visit(node):
        if node is not None and node not in nodes:
            for value in node.inputs:
                visit(None if value is None else value.producer)
            nodes[node] = None

    for node in [*first, *[value.producer for value in outputs]]:
        visit(node)
    return Graph(list(inputs), list(outputs), list(nodes))


def build(inputs, outputs, circle=False):
    return tflite.write(graph(inputs, outputs), circle)


def random_like(value, rng):
    if value.dtype.kind in "iu":
        span = np.iinfo(value.dtype)
        low, high = (span.min, span.max) if value.dtype.itemsize <= 2 else (max(span.min, -100), 100)
        return rng.integers(low, high, value.shape, value.dtype, endpoint=True)
    real, imaginary = rng.standard_normal((2, *value.shape))
    return np.asarray(
        real > 0 if value.dtype == bool else real + 1j * imaginary if value.dtype.kind == "c" else real, value.dtype
    )


def litert(data, kernels="reference", **arguments):
    """A function from inputs to outputs, which keeps its state between calls."""
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=RESOLVERS[kernels], **arguments)
    interpreter.allocate_tensors()

    def run(*arrays):
        for detail, array in zip(interpreter.get_input_details(), arrays):
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
                interpreter.allocate_tensors()
        for detail, array in zip(interpreter.get_input_details(), arrays):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [  # LiteRT cannot return an empty tensor whose shape it found while running
            interpreter.get_tensor(detail["index"])
            if all(detail["shape"])
            else np.empty(detail["shape"], detail["dtype"])
            for detail in interpreter.get_output_details()
        ]

    return run


def assert_same(results, expected, tolerance=1e-5, steps=0):
    """Equal shapes and types; floats within `tolerance`, relative or absolute, and integers within `steps`."""
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in expected]
    for result, wanted in zip(results, expected):
        if wanted.dtype.kind in "fc":
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)
        elif steps:
            np.testing.assert_allclose(result.astype(np.int64), wanted.astype(np.int64), rtol=0, atol=steps)
        else:
            np.testing.assert_array_equal(result, wanted)


def compare(data, *calls, kernels="reference", devices=DEVICES, tolerance=1e-5, steps=0, **options):
    """Check strop against LiteRT over consecutive calls, each a list of inputs. `options` go to `strop.load`."""
    oracle = litert(data, kernels)
    expected = [oracle(*arrays) for arrays in calls]
    for device in devices:
        model = strop.load(data, device=device, **options)
        for arrays, wanted in zip(calls, expected):
            assert_same(model.run(*arrays), wanted, tolerance, steps)
