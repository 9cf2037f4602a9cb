"""Custom operators, built in and users' own, and Circle's operators."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from scipy.special import expit
from tflite_models import DEVICES, assert_same, build, compare, const, litert, op, random_like, tensor

import strop
from strop.formats.tflite import custom_operator

F = np.float32
RNG = np.random.default_rng(0)


def check(data, inputs, expected):
    for device in DEVICES:
        assert_same(strop.load(data, device=device).run(*inputs), [np.asarray(x, F) for x in expected])


def normal(*shape):
    return RNG.standard_normal(shape, F)


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize(("quantization", "classes"), [({}, 1), ({}, 2), ({"scale": 1 / 64, "zero_point": 128}, 1)])
def test_detection_post_process(regular, quantization, classes):
    dtype = np.uint8 if quantization else F
    boxes, scores = tensor(dtype, [1, 40, 4], **quantization), tensor(dtype, [1, 40, 5], **quantization)
    anchors = const(RNG.integers(140, 190, (40, 4)), dtype, **quantization) if quantization else RNG.random((40, 4), F)
    options = {"max_detections": 12, "max_classes_per_detection": classes, "num_classes": 4, "use_regular_nms": regular}
    options |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3, "detections_per_class": 4}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    outputs = [tensor(F) for _ in range(4)]
    op(
        "custom.TFLite_Detection_PostProcess",
        [boxes, scores, anchors],
        outputs,
        custom_options=flexbuffers.Dumps(options),
    )
    data, inputs = build([boxes, scores], outputs), [random_like(x, RNG) for x in (boxes, scores)]
    *expected, count = litert(data)(*inputs)
    for rows in expected:  # LiteRT leaves the rest unwritten
        rows[:, int(count[0]) * (1 if regular else classes) :] = 0
    assert count > 3
    check(data, inputs, [*expected, count])


@pytest.mark.parametrize(("padding", "kernel", "size"), [(1, 2, 10), (2, 3, 11), (1, 4, 10), (1, 3, 10), (1, 3, 9)])
def test_transposed_convolution_with_bias(padding, kernel, size):
    x, options = tensor(F, [1, 5, 5, 3]), struct.pack("<3i", padding, 2, 2)
    operands = [x, normal(4, kernel, kernel, 3), normal(4)]
    y = op("custom.Convolution2DTransposeBias", operands, tensor(F, [1, size, size, 4]), custom_options=options)
    compare(build([x], [y]), [random_like(x, RNG)], kernels="default")


def test_pooling_with_argmax_and_unpooling():
    x, options = tensor(F, [2, 4, 6, 3]), struct.pack("<10i", 1, 3, 2, 3, 2, *[0] * 5)
    pooled = op("custom.MaxPoolingWithArgmax2D", [x], [tensor(F), tensor(F)], custom_options=options)
    restored = op("custom.MaxUnpooling2D", pooled, tensor(F), custom_options=options)
    image = random_like(x, RNG)
    cells = image.reshape(2, 2, 2, 2, 3, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 2, 2, 3, 6)
    kept = np.where(image == cells.max(-1).repeat(2, 1).repeat(3, 2), image, 0)
    check(build([x], [*pooled, restored]), [image], [cells.max(-1), cells.argmax(-1) + 0.1, kept])


def one_node(name, **options):
    x = tensor(F, [2, 3])
    return build([x], [op(f"custom.{name}", [x], tensor(F, [2, 3]), **options)])


def test_a_user_s_operator_compiles_and_is_never_stale():
    data, x = one_node("Scale", custom_options=flexbuffers.Dumps({"factor": 2.5, "T": 0})), normal(2, 3)
    with pytest.raises(strop.ModelError, match=r"custom\.Scale.*custom_operator"):
        strop.load(data)
    custom_operator("Scale")(lambda x, factor: strop.ops.relu(x) * factor)
    check(data, [x], [np.maximum(x, 0) * 2.5])
    assert strop.load(data).native
    custom_operator("Scale")(lambda x, factor: x / factor)
    check(data, [x], [x / 2.5])


def test_a_user_s_numpy_operator():
    custom_operator("Sort", numpy=True)(lambda x, custom_options: np.sort(x, custom_options[0]))
    data, x = one_node("Sort", custom_options=b"\1"), normal(2, 3)
    check(data, [x], [np.sort(x, 1)])
    assert not strop.load(data).native


def circle(name, x, *operands, **options):
    value = tensor(x.dtype, x.shape)
    return build([value], [op(f"circle.{name}", [value, *operands], tensor(F), **options)], circle=True), [x]


@pytest.mark.parametrize(("shape", "axes", "channels"), [((2, 3, 4, 5), (1, 2), (5,)), ((2, 5, 7), 2, (5, 1))])
def test_instance_norm(shape, axes, channels):
    x, scale, bias = normal(*shape), normal(*channels), normal(*channels)
    expected = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01) * scale + bias
    options = {"epsilon": 0.01, "fused_activation_function": "RELU"}
    check(*circle("INSTANCE_NORM", x, scale.ravel(), bias.ravel(), **options), [np.maximum(expected, 0)])


def test_rms_norm():
    x, scale = normal(2, 3, 5), normal(5)
    check(*circle("RMS_NORM", x, scale, epsilon=0.1), [x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * scale])


@pytest.mark.parametrize(
    ("mode", "first", "second"), [("GPT_NEOX", np.s_[:3], np.s_[3:]), ("GPT_J", np.s_[::2], np.s_[1::2])]
)
def test_rope_turns_pairs_as_complex_numbers(mode, first, second):
    x, angles, expected = normal(1, 2, 4, 6), np.empty((4, 6), F), np.empty((1, 2, 4, 6))
    angles[:, first] = angles[:, second] = normal(4, 3)
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[:, first])
    expected[..., first], expected[..., second] = turned.real, turned.imag
    check(*circle("ROPE", x, np.sin(angles), np.cos(angles), mode=mode), [expected])


@pytest.mark.parametrize("every", [False, True])
def test_gru(every):
    x, feed, feed_bias, recur, bias = normal(4, 1, 5), normal(9, 5), normal(9), normal(9, 3), normal(9)
    states = [normal(1, 3)]
    for row in x:
        new, old = np.split(row @ feed.T + feed_bias, 3, 1), np.split(states[-1] @ recur.T + bias, 3, 1)
        update, reset = expit(new[0] + old[0]), expit(new[1] + old[1])
        states.append(update * states[-1] + (1 - update) * np.tanh(new[2] + reset * old[2]))
    model = circle("GRU", x, feed, feed_bias, recur, bias, states[0], return_sequences=every)
    check(*model, [states[1:] if every else states[-1:]])


def test_binary_coded_weights():
    signs, scales, clusters = RNG.random((7, 64)) < 0.5, normal(7), [[2, 2], [1, 3]]
    codes = np.packbits(signs, 1, bitorder="little").view(np.int32)
    weights = np.add.reduceat(np.where(signs, 1, -1)[:, :40] * scales[:, None], [0, 2, 4, 5, 6])
    x, bias = normal(40, 2), normal(5)
    model = circle("BCQ_FULLY_CONNECTED", x, scales, codes, bias, clusters, weights_hidden_size=40)
    check(*model, [weights @ x + bias[:, None]])
    indices = tensor(np.int32, [2])
    rows = op("circle.BCQ_GATHER", [scales, codes, indices, clusters], tensor(F), input_hidden_size=40)
    check(build([indices], [rows], circle=True), [np.int32([4, 1])], [weights[[4, 1]]])
