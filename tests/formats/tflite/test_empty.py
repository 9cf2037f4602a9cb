"""Tensors with no elements, wherever LiteRT takes them."""

import numpy as np
import pytest
import random_layers  # noqa: F401
import random_recurrent  # noqa: F401
from random_models import LAYERS, draw
from tflite_cases import F, Fed, fed, model_of
from tflite_models import DEVICES, assert_same, compare, litert, tensor

import strop

BATCHED = """
    CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED FULLY_CONNECTED/hybrid CONV_2D/hybrid MAX_POOL_2D
    AVERAGE_POOL_2D RESIZE_BILINEAR SOFTMAX LOGISTIC L2_NORMALIZATION QUANTIZE
"""


def check(data, arrays, expected):
    """Compare the model with LiteRT, with the empty axes fixed, and with them left open."""
    for device in DEVICES:
        graph = strop.formats.read(data)
        shapes = {x.name: array.shape for x, array in zip(graph.inputs, arrays)}
        assert_same(strop.load(data, device=device, shapes=shapes, threads=1).run(*arrays), expected)
        for x, array in zip(graph.inputs, arrays):
            x.type = strop.TensorType(x.dtype, [size or "n" for size in array.shape], x.quantization)
        assert_same(strop.load(graph, device=device, threads=1).run(*arrays), expected)


@pytest.mark.parametrize("name", BATCHED.split())
def test_a_batch_of_nothing(name):
    draft = draw(1, name, LAYERS[name].types[:2][-1], depth=1, tame=True)
    y = draft.outputs[0]
    check(draft.data(), [draft.calls[0][0][:0]], [np.empty((0, *y.shape[1:]), y.dtype)])


@pytest.mark.parametrize("name", ["UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"])
def test_a_sequence_of_no_steps(name):
    draft = draw(1, name, "float32", depth=1, tame=True)
    x = np.take(draft.calls[0][0], [], int(not draft.outputs[0].producer.attrs["time_major"]))
    check(draft.data(), [x], litert(draft.data())(x))


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("SLICE", [fed(4, 0), Fed([1, 0]), [2, -1]]),
        ("GATHER", [fed(0, 3), Fed(np.int32([]))]),
        ("CONCATENATION", [fed(0, 3), fed(2, 3)]),
        ("SUM", [fed(0, 3), [0]]),
        ("REDUCE_PROD", [fed(0, 3), [0]]),
        ("PAD", [fed(0, 3), [[1, 1], [0, 0]]]),
    ],
)
def test_an_empty_operand(name, operands):
    data, arrays = model_of(name, operands, F)
    compare(data, arrays)


def test_a_quantised_product_of_nothing_is_one():
    data, arrays = model_of("REDUCE_PROD", [fed(0, 2, dtype=np.int8, scale=0.1), [0]], tensor(np.int8, [], 0.25, 3))
    check(data, arrays, [np.int8([7, 7])])
