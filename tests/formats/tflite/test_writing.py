"""Graphs of other operators, written as TFLite: LiteRT must compute from the file what strop does from the graph."""

import numpy as np
import onnx.parser
import pytest
from onnx.numpy_helper import from_array
from onnx_models import single
from onnxruntime import InferenceSession
from tflite_models import assert_same, const, litert, random_like, tensor

import strop
from strop import Quantization, formats, ops
from strop.ir import Variable
from strop.operators import primitives as p
from strop.operators.tensors import indexing

F, I = np.float32, np.int32  # noqa: E741
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, F)


def check(function, *specs, calls=None, tolerance=2e-5, steps=0):
    """Returns the file's operators."""
    graph = strop.trace(function, *[spec.type for spec in specs])
    data = formats.tflite.write(graph)
    runs = [
        strop.load(graph, device="reference").run,
        litert(data, "builtin"),
        strop.load(data, device="reference").run,
    ]
    for inputs in calls or [[random_like(spec, RNG) for spec in specs]]:
        expected, *others = (run(*inputs) for run in runs)
        for results in others:
            assert_same(results, expected, tolerance, steps)
    return [node.op.removeprefix("tflite.") for node in formats.read(data).nodes]


UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor log1p negative round sign sin sinh square
    tan tanh trunc elu gelu hard_sigmoid hard_swish relu relu6 sigmoid softplus softsign softmax log_softmax
    cumsum cumprod leaky_relu l2_normalization layer_norm argmax mean reverse transpose"""
BINARY = "add sub mul div floor_divide floor_mod mod maximum minimum less greater_equal equal logical_and logical_xor"


def test_unary_operators():
    x = np.concatenate([RNG.uniform(-0.99, 0.99, (3, 6)), [[0, 1e-6, -1e-3, 0.5, -0.5, 0.02]]]).astype(F)
    check(lambda x: [getattr(ops, name)(x) for name in UNARY.split()], tensor(F, x.shape), calls=[[x]])


@pytest.mark.parametrize("dtype", [F, I, np.int8, np.uint8])
def test_binary_operators(dtype):
    a, b = tensor(dtype, [5, 7]), tensor(dtype, [7])
    names = BINARY.split() + ["and_", "or_", "xor"] * (dtype != F)
    inputs = [random_like(a, RNG), np.array([1, 2, 3, 5, -7, 100, -3]).astype(dtype)]
    check(lambda a, b: [getattr(ops, name)(a, b) for name in names], a, b, calls=[inputs])


def test_movement_and_indexing():
    def function(x, at):
        return [
            x[::-1, 1:, ::2],
            x[1::-2],
            ops.pad(x, [(0, 1), (2, 0), (1, 1)], value=3.0),
            ops.pad(x, [(0, 0), (2, 1), (0, 0)], "reflect"),
            ops.concat([x, ops.tile(x, [1, 2, 1])], 1),
            ops.gather(x, at, 1),
            ops.scatter_nd(x, at[:, None], x[:2] * 2),
            *ops.topk(x, 2),
            ops.one_hot(at, 4),
            x,
        ]

    check(function, tensor(F, [3, 4, 5]), tensor(I, [2]), calls=[[normal(3, 4, 5), I([2, 0])]])


def test_a_channels_first_network_becomes_plain_layers():
    def network(x):
        x = ops.relu6(ops.conv2d(x, normal(8, 3, 3, 3), normal(8), stride=2, padding="same"))
        x = ops.relu(ops.depthwise_conv2d(x, normal(16, 1, 3, 3) / 9, normal(16), padding=1))
        x = ops.global_avgpool2d(ops.maxpool2d(x, 2))
        return ops.softmax(ops.fullyconnected(ops.reshape(x, (2, -1)), normal(5, 16) / 9, normal(5)))

    operators = [name for name in check(network, tensor(F, [2, 3, 12, 12])) if name not in ("TRANSPOSE", "RESHAPE")]
    assert operators == ["CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D", "FULLY_CONNECTED", "SOFTMAX"]


def test_other_windows():
    def function(x):
        return [
            ops.conv2d(x, normal(6, 2, 2, 3), groups=2, padding=[(2, 0), (1, 3)], dilation=2),
            ops.deconv2d(x, normal(4, 3, 3, 3), stride=2),
            ops.avgpool2d(x, 3, 2, padding=1, ceil_mode=True),
            ops.maxpool2d(x, 3, 2, padding=[(2, 0), (0, 1)]),
            ops.matmul(x, x, transpose_b=True),
            ops.resize(x, (9, 5)),
        ]

    check(function, tensor(F, [1, 4, 7, 8]))


@pytest.mark.parametrize(
    ("dtype", "zero", "scales"), [(np.int8, 0, np.linspace(0.002, 0.004, 4)), (np.uint8, 120, 0.003)]
)
@pytest.mark.parametrize(
    ("name", "shape", "weights", "builtin"),
    [
        ("conv2d_relu", [1, 3, 6, 6], [4, 3, 3, 3], "CONV_2D"),
        ("depthwise_conv2d_relu6", [1, 4, 6, 6], [4, 1, 3, 3], "DEPTHWISE_CONV_2D"),
        ("fullyconnected", [3, 20], [4, 20], "FULLY_CONNECTED"),
    ],
)
def test_quantised_layers_stay_quantised(dtype, zero, scales, name, shape, weights, builtin):
    weights = const(RNG.integers(-110, 110, weights) + zero, dtype, scale=scales, zero_point=zero)
    options = {"output_quantization": Quantization(0.07, zero - 9)} | ({} if len(shape) == 2 else {"padding": (2, 1)})
    x = tensor(dtype, shape, 0.05, zero + 5)
    operators = check(lambda x: getattr(ops, name)(x, weights, normal(4), **options), x, steps=1)
    assert set(operators) - {"TRANSPOSE", "PAD"} == {builtin}


def test_quantised_neighbours():
    own, unit = Quantization(0.03, 4), Quantization(1 / 256, -128)

    def function(x):
        x = ops.quantize(x, own)
        results = [ops.add(x, x, output_quantization=Quantization(0.07)), ops.softmax(x, output_quantization=unit)]
        return [*results, ops.maxpool2d(x, 2), ops.avgpool2d(x, 2), ops.dequantize(x)]

    operators = check(function, tensor(F, [1, 3, 4, 4]), steps=1)
    assert set(operators) - {"TRANSPOSE"} == {
        "QUANTIZE",
        "ADD",
        "SOFTMAX",
        "MAX_POOL_2D",
        "AVERAGE_POOL_2D",
        "DEQUANTIZE",
    }


def test_integer_products_are_exact():
    x, weights = tensor(np.int8, [2, 3000]), RNG.integers(100, 128, (3000, 3)).astype(np.int8)
    check(lambda x: ops.matmul(x, weights), x, calls=[[RNG.integers(100, 128, x.shape).astype(np.int8)]])


def test_open_sizes_stay_open():
    def function(x):
        rows = ops.reshape(ops.conv2d(x, normal(2, 3, 3, 3), stride=2, padding="same"), (x.shape[0], 2, -1))
        return [ops.mean(rows, -1), ops.concat([rows, rows[..., ::-1]], 2), indexing.nonzero(rows > 0)]

    check(function, tensor(F, ["n", 3, "h", 4]), calls=[[normal(1, 3, 5, 4)], [normal(3, 3, 8, 4)]])


def test_loops_branches_and_state():
    total = Variable("total", np.ones(3, F))

    def function(x):
        last, every = p.repeat(4, lambda i, sum: [sum + p.take(x, i), sum * 2], [p.read_state(total)])
        p.write_state(total, last)
        return [every, *p.cond(x[0, 0] > 0, lambda: [last], lambda: [-last])]

    check(function, tensor(F, [4, 3]), calls=[[sign * abs(normal(4, 3))] for sign in (1, -1, 1)])


def test_what_cannot_be_written_is_named_and_leaves_no_file(tmp_path):
    graph = strop.trace(lambda x: ops.exp(x, name="growth"), tensor(np.float64, [4]).type)
    with pytest.raises(strop.ModelError, match=r"exp of float64.*growth"):
        strop.save(graph, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("dtype", "scales", "expected"),
    [
        (np.int8, [0.002, 0.001, 0.003], "TRANSPOSE CONV_2D TRANSPOSE"),
        (np.uint8, [0.002] * 3, "QUANTIZE TRANSPOSE CONV_2D QUANTIZE TRANSPOSE"),
        (np.uint8, [0.002, 0.001, 0.003], "QUANTIZE TRANSPOSE CONV_2D QUANTIZE TRANSPOSE"),
    ],
)
def test_an_onnx_quantised_group_becomes_a_quantised_builtin(dtype, scales, expected):
    name, x = dtype.__name__, random_like(tensor(dtype, [1, 4, 6, 6]), RNG)
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        g ({name}[1, 4, 6, 6] x) => ({name}[1, 3, 4, 4] y) <float s = {{0.1}}, {name} z = {{90}}> {{
            real = DequantizeLinear(x, s, z)
            weights = DequantizeLinear<axis = 0>(w, scales)
            sums = Conv(real, weights)
            kept = Relu(sums)
            y = QuantizeLinear(kept, s, z)
        }}""")
    weights = RNG.integers(-127, 128, [3, 4, 3, 3], np.int8)
    model.graph.initializer.extend([from_array(weights, "w"), from_array(F(scales), "scales")])
    data = formats.tflite.write(formats.read(model.SerializeToString()), rounding="fast")
    ops = [node.op.removeprefix("tflite.") for node in formats.read(data).nodes]
    assert [op for op in ops if op != "RESHAPE"] == expected.split()
    assert_same(litert(data)(x), InferenceSession(model.SerializeToString()).run(None, {"x": x}), steps=1)


def test_a_fourier_transform_is_written_in_float32():
    model = single("DFT", [x := normal(2, 96, 1)], onesided=1)
    (result,) = litert(formats.tflite.write(formats.read(model.SerializeToString())))(x)
    np.testing.assert_allclose(result.view(np.complex64), np.fft.rfft(x, axis=1), atol=2e-5)
