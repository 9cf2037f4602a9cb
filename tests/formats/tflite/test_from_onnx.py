"""ONNX operators that become one builtin, or must not: LiteRT on the written file against ONNX Runtime."""

from itertools import product

import numpy as np
import pytest
from onnx_models import single
from onnxruntime import InferenceSession
from tflite_models import litert

from strop import formats

F, RNG = np.float32, np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 6, 5), F)
COORDINATES = ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")


def written(op, constants=(), **attrs):
    """The builtins of the file, once it has given ONNX Runtime's result."""
    model = single(op, [X], constants, **attrs).SerializeToString()
    data = formats.tflite.write(formats.read(model))
    np.testing.assert_allclose(litert(data)(X)[0], InferenceSession(model).run(None, {"x0": X})[0], atol=2e-5)
    return {node.op.removeprefix("tflite.") for node in formats.read(data).nodes} - {"TRANSPOSE", "RESHAPE"}


@pytest.mark.parametrize(
    ("op", "constants", "attrs", "builtin"),
    [
        ("HardSwish", [], {}, "HARD_SWISH"),
        ("LeakyRelu", [], {"alpha": 0.3}, "LEAKY_RELU"),
        ("Gelu", [], {"approximate": "tanh", "opset": 20}, "GELU"),
        ("PRelu", [F([1, -2, 0.5]).reshape(3, 1, 1)], {}, "PRELU"),
        ("PRelu", [F([-0.5])], {}, "LEAKY_RELU"),
        ("Softmax", [], {"axis": 1}, "SOFTMAX"),
        ("Softmax", [], {"axis": 1, "opset": 11}, None),
        ("GlobalAveragePool", [], {}, "MEAN"),
        ("ReduceMean", [[-1, -2]], {"keepdims": 0}, "MEAN"),
        ("ReduceMean", [[0, 2]], {}, "MEAN"),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4}, "AVERAGE_POOL_2D"),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}, None),
        ("AveragePool", [], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}, "AVERAGE_POOL_2D"),
        ("Upsample", [F([1, 1, 2, 3])], {"opset": 9}, "RESIZE_NEAREST_NEIGHBOR"),
        ("Resize", [None, F([1, 1, 2, 2])], {"mode": "linear"}, "RESIZE_BILINEAR"),
    ],
)
def test_operators(op, constants, attrs, builtin):
    found = written(op, constants, **attrs)
    assert found == {builtin} if builtin else len(found) > 1


@pytest.mark.parametrize("size", [[None, F([1, 1, 3, 2])], [None, F([1, 1, 1.5, 1.5])], [None, None, [2, 3, 4, 9]]])
def test_resizes(size):
    found = set()
    for coordinates, rounding in product(COORDINATES, ("floor", "round_prefer_floor", "round_prefer_ceil", None)):
        mode = {"nearest_mode": rounding} if rounding else {"mode": "linear"}
        found |= written("Resize", size, coordinate_transformation_mode=coordinates, **mode)
    assert "GATHER" in found


def test_transposed_convolutions():
    builtins = 0
    for taps, stride, before, after, extra in product((1, 2, 3, 4), (1, 2), (0, 1), (0, 1), (0, 1)):
        if extra < stride:
            constants = RNG.standard_normal((3, 2, taps, taps), F), F([1, 2])
            geometry = {"strides": [stride] * 2, "pads": [before, before, after, after], "output_padding": [extra] * 2}
            builtins += written("ConvTranspose", constants, **geometry) == {"TRANSPOSE_CONV"}
    assert builtins > 12


def test_a_transposed_convolution_that_crops_its_start_is_sliced():
    geometry = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
    found = written("ConvTranspose", [RNG.standard_normal((3, 2, 3, 3), F)], **geometry)
    assert found - {"SLICE", "STRIDED_SLICE"} == {"TRANSPOSE_CONV"}
