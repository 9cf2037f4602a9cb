"""The arithmetic builtins against LiteRT and TensorFlow Lite Micro: each in each type, then the unusual cases."""

import ml_dtypes
import numpy as np
import pytest
import random_layers  # noqa: F401
import random_recurrent
from random_models import LAYERS, Draft, check, check_micro, draw, like
from tflite_models import DEVICES, assert_same, build, compare, const, litert, op, random_like, tensor

import strop

CASES = [(name, dtype) for name, layer in LAYERS.items() for dtype in layer.types]
MICRO = {
    "int8 int16": "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED "
    "LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN MUL PRELU QUANTIZE RELU RELU6 RSQRT SOFTMAX SUB SUM TANH TRANSPOSE_CONV",
    "int8": "DIV ELU HARD_SWISH L2_NORMALIZATION LESS LOG_SOFTMAX RESIZE_BILINEAR SQUARED_DIFFERENCE SVDF "
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
STRIDES = {"stride_w": 1, "stride_h": 1}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def results(x, y, array, **options):
    """The one output on each device."""
    return [strop.load(build([x], [y]), device=device, threads=1, **options).run(array)[0] for device in DEVICES]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_each_layer(name, dtype):
    first = 3 * CASES.index((name, dtype))
    check(draw(first, name, dtype, depth=1), DEVICES if dtype in LAYERS[name].types[:2] else ["reference"])
    for seed in (first + 1, first + 2):
        check(draw(seed, name, dtype, depth=1), ["reference"])


@pytest.mark.parametrize("seed", range(20))
def test_several_layers(seed):
    check(draw(seed, depth=4))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for types, names in MICRO.items() for name in names.split() for dtype in types.split()],
)
def test_micro_rounding(name, dtype):
    for seed in range(3):
        check_micro(draw(seed, name, dtype, depth=1, tame=True), ["reference"])


@pytest.mark.parametrize("name", ["ADD_N", "CUMSUM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_types_that_only_micro_takes(rng, name):
    draft = Draft(rng, tame=True)
    x = draft.feed(draft.typed(np.int16 if "LSTM" in name else np.int8, shape=[2, 5, 9]))
    if "LSTM" in name:
        y = LAYERS[name].make(draft, x)
        y.type = strop.TensorType(y.dtype, [2, 5, y.producer.inputs[18].shape[1]], y.quantization)
    else:
        y = op(name, [x, draft.feed(like(x, x.shape)) if name == "ADD_N" else 1], draft.typed(np.int8, 12, x.shape))
    draft.outputs = [y]
    check_micro(draft)


def test_the_three_roundings_of_a_matrix_product():
    x = tensor(np.int8, [4, 1], 1)
    y = op("FULLY_CONNECTED", [x, const([[1]], np.int8, scale=1), None], tensor(np.int8, [], 4))
    for rounding, expected in [("fast", [0, 0, 2, -2]), ("reference", [0, 1, 3, -3]), ("micro", [1, 1, 3, -3])]:
        for result in results(x, y, np.int8([[1], [2], [10], [-10]]), rounding=rounding):
            assert result.ravel().tolist() == expected


def test_the_scale_of_a_uint8_convolution_is_worked_out_in_float64(rng):
    x, scales = tensor(np.uint8, [1, 64, 64, 1], 0.107, 128), np.float32([0.107, 0.0913, 21.7])
    narrow, wide = (float(real(scales[0]) * scales[1]) / float(scales[2]) for real in (np.float32, np.float64))
    assert narrow != wide
    bias = const(rng.integers(-200000, 200000, 250), np.int32, scale=scales[0] * scales[1])
    weights = const(rng.integers(0, 256, [250, 1, 1, 1]), np.uint8, scale=scales[1], zero_point=120)
    y = op("CONV_2D", [x, weights, bias], tensor(np.uint8, [], scales[2], 128), **STRIDES)
    compare(build([x], [y]), [random_like(x, rng)], rounding="reference")


@pytest.mark.parametrize("rounding", ["fast", "reference"])
def test_dead_channels_with_extreme_biases(rng, rounding):
    x, scales = tensor(np.int8, [1, 3, 3, 5], 0.02, -128), np.float32([1e-9, 2e-8, 1e-12, 1e-6])
    bias = const([2**31 - 1, -(2**31) + 1, 2**31 - 1, 2**30], scale=scales * 0.02)
    y = op(
        "CONV_2D", [x, const(np.zeros([4, 1, 1, 5]), np.int8, scale=scales), bias], tensor(np.int8, [], 0.05), **STRIDES
    )
    compare(build([x], [y]), [random_like(x, rng)], rounding=rounding, steps=rounding == "fast")


def test_sums_of_int16_past_32_bits():
    x = tensor(np.int16, [1, 1, 1, 1000], 1)
    weights, bias = const(np.full([2, 1, 1, 1000], 127), np.int8, scale=1), const([0, -(2**33)], np.int64, scale=1)
    y = op("CONV_2D", [x, weights, bias], tensor(np.int16, [], 2e5), **STRIDES)
    compare(build([x], [y]), [np.full(x.shape, 32767, np.int16)], rounding="reference")


def test_int16_weights(rng):
    x, weights = tensor(np.int16, [3, 40], 1e-4), tensor(np.int16, [7, 40], 1e-5)
    y = op("FULLY_CONNECTED", [x, weights, None], tensor(np.int16, [], 2e-4))
    compare(build([x, weights], [y]), [random_like(x, rng), random_like(weights, rng)], rounding="reference")


def test_shuffled_weights(rng):
    x = tensor(np.uint8, [4, 32], 2**-7, 128)
    weights = const(rng.integers(0, 128, [8, 32]), np.uint8, scale=0.003, zero_point=128)
    inputs = [x, weights, const(rng.integers(-999, 999, 8), np.int32, scale=0.003 / 128)]
    outputs = [tensor(np.int16, [], 2**-12), tensor(np.uint8, [4, 32], 1)]
    y, _ = op("FULLY_CONNECTED", inputs, outputs, weights_format="SHUFFLED4x16INT8")
    compare(build([x], [y]), [random_like(x, rng)], rounding="reference")


def block_weights(rng, rows):
    scales = rng.uniform(0.01, 0.1, [rows, 3]).astype(np.float16)
    return const(rng.integers(-8, 8, [rows, 96]).astype(ml_dtypes.int4), scale=scales, axis=1, block_size=32)


def test_block_quantised_weights(rng):
    x = tensor(np.float32, [5, 96])
    y = op("FULLY_CONNECTED", [x, block_weights(rng, 8), const(rng.normal(size=8), np.float32)], tensor(np.float32))
    one_sided = np.float32(abs(random_like(x, rng)) * [[0], [1], [-1], [1e4], [1e-4]])
    compare(build([x], [y]), [random_like(x, rng)], [one_sided], kernels="builtin")


def test_block_quantised_embeddings(rng):
    ids = tensor(np.int32, [4])
    y = op("EMBEDDING_LOOKUP", [ids, block_weights(rng, 6)], tensor(np.float32))
    compare(build([ids], [y]), [np.int32([5, 0, 2, 5])])


def test_int4_convolution_weights(rng):
    x, scales = tensor(np.int8, [1, 5, 5, 3], 0.1, 4), [0.1, 0.2, 0.05]
    weights = const(rng.integers(-7, 8, [3, 3, 3, 3]).astype(ml_dtypes.int4), scale=scales)
    y = op(
        "CONV_2D", [x, weights, const([5, 0, -70], scale=np.float32(scales) / 10)], tensor(np.int8, [], 0.4), **STRIDES
    )
    compare(build([x], [y]), [random_like(x, rng)], rounding="reference")


def test_quantising_to_int4_and_by_channel(rng):
    x = tensor(np.float32, [4, 6])
    stored = [tensor(ml_dtypes.int4, [], 0.1, 1), tensor(np.int8, [4, 6], rng.uniform(0.01, 0.1, 6), range(6), axis=1)]
    outputs = [op("DEQUANTIZE", [op("QUANTIZE", [x], each)], tensor(np.float32)) for each in stored]
    compare(build([x], outputs), [random_like(x, rng)], rounding="reference", tolerance=0)


def test_bfloat16(rng):
    x = tensor(np.float32, [3, 20])
    half = op("TANH", [op("CAST", [x], tensor(ml_dtypes.bfloat16))], tensor(ml_dtypes.bfloat16))
    compare(build([x], [op("CAST", [half], tensor(np.float32))]), [random_like(x, rng)], tolerance=0)


@pytest.mark.parametrize("second", ["MEAN", "SUM", "SQRT"])
def test_float16_is_rounded_between_operators_but_for_a_sum_of_squares(second):
    x = tensor(np.float16, [2, 4])
    squares = op("MUL", [x, x], like(x, x.shape))
    y = op(second, [squares], like(x, x.shape)) if second == "SQRT" else op(second, [squares, [1]], like(x, [2]))
    compare(build([x], [y]), [np.float16([[300, 1, -2, 3], [0.1, 7, 5, 1]])], kernels="default", tolerance=1e-3)


def test_a_product_of_int16_into_bytes(rng):
    a, b = tensor(np.int16, [300], 2**-15), tensor(np.int16, [300], 2**-15)
    y = op("MUL", [a, b], tensor(np.int8, [], 2**-7))
    compare(build([a, b], [y]), [random_like(a, rng), random_like(b, rng)], rounding="reference")


def test_diagonal_recurrent_weights(rng):
    def weights(*shape):
        return [const(rng.normal(size=shape) / 2, np.float32) for _ in range(4)]

    x, state = tensor(np.float32, [2, 5, 3]), [tensor(np.float32, [2, 6]) for _ in range(2)]
    inputs = [x, *weights(6, 3), *weights(6), *[None] * 3, *weights(6), None, None, *state]
    options = {"fused_activation_function": "TANH", "diagonal_recurrent_tensors": True}
    y = op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, tensor(np.float32), (18, 19), **options)
    compare(build([x], [y]), [random_like(x, rng)], [random_like(x, rng)])


def lstm_with_8_bit_gates(seed, coupled=True):
    d = Draft(np.random.default_rng(seed), tame=True)
    x, cells, units = d.feed(d.typed(np.int8, shape=d.shape(2))), d.channels() + 3, d.channels()
    tensors = random_recurrent.lstm_tensors(d, x, np.int8, cells, units, coupled)[:15]
    tensors += [random_recurrent.weights(d, np.int8, units, cells), random_recurrent.bias(d, x, units)]
    tensors[7].data[:] = 0  # LiteRT loses the state's product in the output gate
    state = [d.typed(np.int8, 1, [x.shape[0], units]), tensor(np.int16, [x.shape[0], cells], 2**-15)]
    norms = random_recurrent.per_gate(coupled, lambda: random_recurrent.weights(d, np.int16, cells))
    options = {"fused_activation_function": "TANH", "cell_clip": d.pick(0.0, 0.3, 10.0), "proj_clip": d.pick(0.0, 0.7)}
    options["intermediates"] = [d.typed(np.int8, shape=[0]).type for _ in range(12)]
    d.outputs = [op("LSTM", [x, *tensors, *state, *norms], like(state[0]), (18, 19), **options)]
    return d


@pytest.mark.parametrize("seed", range(6))
def test_an_lstm_with_8_bit_gates(seed):
    draft = lstm_with_8_bit_gates(seed)
    compare(draft.data(), *draft.calls, devices=DEVICES if seed < 2 else ["reference"])


def test_8_bit_gates_have_no_input_gate():
    with pytest.raises(strop.ModelError, match="no input gate"):
        strop.load(lstm_with_8_bit_gates(0, coupled=False).data(), device="reference")


@pytest.mark.parametrize("axis", [0, 1])
def test_embeddings_with_a_scale_for_each_row_or_column(rng, axis):
    ids, steps, scales = tensor(np.int32, [3]), rng.integers(-99, 99, [3, 3]), np.float32([0.5, 2, 8])
    y = op("EMBEDDING_LOOKUP", [ids, const(steps, np.int8, scale=scales, axis=axis)], tensor(np.float32))
    expected = np.float32(steps * np.expand_dims(scales, 1 - axis))[[2, 0, 2]]
    assert_same(results(ids, y, np.int32([2, 0, 2])), [expected] * len(DEVICES))


@pytest.mark.parametrize("rounding", ["fast", "reference"])
@pytest.mark.parametrize("count", [1000, 5000])
def test_a_flat_softmax_of_many_classes(rounding, count):
    """LiteRT's reference kernel aborts on these."""
    x = tensor(np.int8, [1, count], 0.1)
    y = op("SOFTMAX", [x], tensor(np.int8, [], 2**-8, -128), beta=1.0)
    for result in results(x, y, np.zeros(x.shape, np.int8), rounding=rounding):
        assert_same([result], [np.full(x.shape, -128, np.int8)])


@pytest.mark.parametrize("rounding", ["fast", "reference"])
@pytest.mark.parametrize("name", ["CONV_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "MEAN", "SOFTMAX", "TRANSPOSE_CONV"])
def test_open_sizes_give_the_bytes_of_fixed_ones(name, rounding):
    draft = draw(7, name, "int8", depth=1, tame=True)
    expected = strop.load(draft.data(), device="reference", rounding=rounding).run(*draft.calls[0])
    graph = strop.formats.read(draft.data())
    x = graph.inputs[0]
    x.type = strop.TensorType(x.dtype, [*[f"size{i}" for i in range(x.rank - 1)], x.shape[-1]], x.quantization)
    assert_same(strop.load(graph, rounding=rounding, threads=1).run(*draft.calls[0]), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "make", "array", "message"),
    [
        ("DIV", lambda x: [const([1, 2]), x], np.int32([1, 0]), "zero"),
        ("POW", lambda x: [const([1, 2]), x], np.int32([1, -1]), "negative exponent"),
        ("EMBEDDING_LOOKUP", lambda x: [x, const([[1], [2]])], np.int32([0, 2]), "ind"),
        ("RSQRT", lambda x: [x], np.int8([1, -1]), "not negative"),
    ],
)
def test_inputs_outside_the_domain(device, name, make, array, message):
    x, y = (tensor(array.dtype, [2], 0.1 if array.itemsize == 1 else None) for _ in range(2))
    model = strop.load(build([x], [op(name, make(x), y)]), device=device, threads=1)
    with pytest.raises(strop.InputError, match=message):
        model.run(array)


@pytest.mark.parametrize(
    ("name", "x", "y", "options", "message"),
    [
        ("SIN", tensor(np.int32, [2]), tensor(np.int32), {}, "takes float32.*not int32"),
        ("RELU", tensor(np.int8, [2], 1), tensor(np.int8, [], 0), {}, "positive scale"),
        ("TANH", tensor(np.int8, [2], 1), tensor(np.int8), {}, "no quantisation"),
        ("RELU", tensor(np.int8, [2], 1, 300), tensor(np.int8, [], 1), {}, "zero point"),
        ("RELU", tensor(np.float32, [2]), tensor(np.int8, [], 1), {}, "gives float32"),
        ("FAKE_QUANT", tensor(np.float32, [2]), tensor(np.float32), {"min": 1.0, "max": 0.0}, "cannot span"),
    ],
)
def test_operators_that_make_no_sense(name, x, y, options, message):
    with pytest.raises(strop.ModelError, match=message):
        strop.load(build([x], [op(name, [x], y, **options)]), device="reference")


@pytest.mark.parametrize("name", ["EQUAL", "LESS"])
@pytest.mark.parametrize(("scale", "ratio"), [(1e-4, 1), (1e-4, 3), (0.7, 7)])
def test_int16_comparisons_break_near_ties_as_litert_does(name, scale, ratio):
    a, b = tensor("int16", [4000], scale), tensor("int16", [4000], scale * ratio)
    data = build([a, b], [op(name, [a, b], tensor(bool, [4000]))])
    y = np.arange(-2000, 2000, dtype=np.int16)
    x = y * ratio + y % 3 - 1
    assert_same(strop.load(data).run(x, y), litert(data, "reference")(x, y))
