"""Operators on arrays: operand conversion, the cache of compiled calls, quantised tensors and errors."""

import numpy as np
import pytest
from ops.oracles import ort

import strop
from strop import InputError, Quantization, ops
from strop.ops import eager
from strop.passes.decompose import decompose

rng = np.random.default_rng(5)
X = np.ones((1, 2, 3, 3), np.float32)


def same(result, wanted):
    np.testing.assert_array_equal(result, wanted, strict=True)


def test_numbers_take_the_type_of_tensors():
    same(ops.add(np.float16([1, 2]), 0.5), np.float16([1.5, 2.5]))
    same(ops.sub(3, np.uint8([1, 2])), np.uint8([2, 1]))
    same(ops.mul(np.int32([1, 2]), 0.5), np.float32([0.5, 1]))
    same(ops.where([True, False], 1, np.float32([7, 8])), np.float32([1, 8]))
    same(ops.negative([1.5]), np.float32([-1.5]))
    same(ops.add(np.int8([1]), np.int32([300])), np.int32([301]))
    same(ops.sqrt(np.float64(2)), np.sqrt(np.array(2.0)))
    same(ops.arange(3), np.int32([0, 1, 2]))
    same(ops.arange(3.0), np.float32([0, 1, 2]))


def test_any_memory_layout_and_size():
    x = rng.standard_normal((4, 6), np.float32)
    for view in (x.T, x[::2, ::-1], x[:0], x.astype(">f4"), np.broadcast_to(x[0], (3, 6))):
        same(ops.square(view), np.square(view))
        same(ops.reverse(view), view[::-1].astype(np.float32))
    assert not np.shares_memory(ops.reshape(x, x.shape), x)


def test_no_regions_and_no_boxes():
    assert ops.roi_align(X, np.zeros((0, 5), np.float32), 2).shape == (0, 2, 2, 2)
    same(ops.non_max_suppression(np.zeros((0, 4)), np.zeros(0), 2, fill=-1), np.int32([-1, -1]))


def test_an_elementwise_operator_compiles_once_for_all_sizes_and_numbers():
    ops.maximum(np.float32([1]), 0.0)
    before = eager._compiled.cache_info().misses
    for size in range(1, 40):
        x = rng.standard_normal((size, 3), np.float32)
        same(ops.maximum(x, size / 64), np.maximum(x, size / 64))
    assert eager._compiled.cache_info().misses == before


def test_array_arguments_are_not_baked_in():
    x = np.float32([[1, 2]])
    for weights in (np.float32([[1, 0]]), np.float32([[0, 5]])):
        same(ops.fullyconnected(x, weights), x @ weights.T)


def test_quantising_and_moving_keep_the_bytes():
    quantization = Quantization(0.25, -7)
    x = ops.quantize(np.float32([[-99, 0.125, 0.375, 99]]), quantization)
    same(np.asarray(x), np.int8([[-128, -7, -5, 127]]))
    same(ops.dequantize(x), np.float32([[-30.25, 0, 0.5, 33.5]]))
    padded = ops.pad(x, [0, (1, 0)], value=1)
    assert padded.quantization == ops.relu(x).quantization == quantization
    same(padded.data, np.int8([[-3, -128, -7, -5, 127]]))
    same(ops.add(x, 1), ops.dequantize(x) + 1)
    same(ops.add(x, 1, output_quantization=Quantization(1, 9), output_dtype=np.uint8).data, np.uint8([[0, 10, 11, 43]]))


def test_tensors_with_unlike_quantisations_move_as_real_numbers():
    x = ops.QuantizedArray(np.int8([[1, 2], [3, 4]]), Quantization([1, 0.5], axis=1))
    same(ops.transpose(x), np.float32([[1, 3], [1, 2]]))
    parts = [ops.QuantizedArray(np.int8([4]), Quantization(scale)) for scale in (1, 2)]
    same(ops.concat(parts), np.float32([4, 8]))


def test_a_quantised_convolution_sums_in_integers(device):
    # Seven-bit weights, because ONNX Runtime's sums saturate on CPUs without VNNI.
    x, weights = rng.integers(0, 256, (1, 3, 6, 5), np.uint8), rng.integers(-63, 64, (4, 3, 3, 3), np.int8)
    bias, scales = rng.integers(-999, 999, 4, np.int32), np.float32([1, 2, 4, 8]) / 1024

    def layer(x):
        stored = ops.constant(weights, quantization=Quantization(scales))
        return ops.conv2d_relu(x, stored, bias, padding=1, output_quantization=Quantization(4, 20))

    graph = strop.trace(layer, (x.shape, x.dtype, Quantization(0.5, 120)))
    assert [node.output.dtype for node in decompose(graph).graph.nodes if node.op == "convolve"] == [np.int32]
    operands = [x, np.float32(0.5), np.uint8(120), weights, scales, np.int8([0] * 4), np.float32(4), np.uint8(20), bias]
    wanted = ort("QLinearConv", *map(np.asarray, operands), pads=[1] * 4)
    same(strop.load(graph, device=device).run(x)[0], np.maximum(wanted, 20))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.add(X, X[..., :2]), "ops.add: shapes .* do not broadcast"),
        (lambda: ops.add(np.uint8([1]), 300), "cannot use 300"),
        (lambda: ops.exp(np.int32([1])), "ops.exp: it does not take int32"),
        (lambda: ops.exp("one"), "expected numbers"),
        (lambda: ops.div(np.int32([1]), 0), "division by zero"),
        (lambda: ops.gather(X, [1]), "out of range"),
        (lambda: ops.gather(X, [0.0]), "indices must be integers"),
        (lambda: ops.segment_sum(X[0], [1, 0], 2), "must ascend"),
        (lambda: ops.segment_sum(X[0], [0, 2], 2), "number of segments"),
        (lambda: ops.conv2d(X, X, X), "bias of"),
        (lambda: ops.conv2d(X, X, stride=0), "positive size or step"),
        (lambda: ops.conv2d(X, X, layout="CHW"), "layout must be"),
        (lambda: ops.maxpool2d(X, 2, padding="full"), "unknown padding"),
        (lambda: ops.pad(X, 1, "mirror"), "unknown padding mode"),
        (lambda: ops.space_to_depth(X, 2), "does not divide"),
        (lambda: ops.topk(X, 4), "top 4"),
        (lambda: ops.roi_align(X, [[1, 0, 0, 1, 1]], 2), "out of range"),
        (lambda: ops.broadcast_to(X, (10**9, 2, 3, 3)), "max_tensor_bytes"),
        (lambda: ops.roi_align(X, [[0, 0, 0, 1e4, 1]], 2), "larger than the image"),
        (lambda: ops.add(X, None), "`b` must be a tensor"),
        (lambda: ops.exp(X, output_dtype=np.int8), "needs output_quantization"),
        (lambda: ops.arange(0, 1, 0), "step of 0"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(InputError, match=words):
        call()


@pytest.mark.parametrize("call", [lambda: ops.add(X), lambda: ops.exp(X, x=X), lambda: ops.sum(X, axes=1)])
def test_wrong_signatures(call):
    with pytest.raises(TypeError, match="argument"):
        call()
