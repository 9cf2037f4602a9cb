import numpy as np
import pytest
from ort_oracle import Net, on_each_device, primitives, product_types

import strop

BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def operand(net, dtype, *shape):
    """A run-time tensor, its scale and its zero point."""
    return net.input(net.integers(dtype, *shape)), net.scales(), middle(net, dtype)


def middle(net, dtype):
    return dtype(net.rng.integers(-20, 20) + (128 if dtype == np.uint8 else 0))


def weights(net, *shape, axis):
    scales = net.scales(shape[axis], about=0.002)
    return net.DequantizeLinear(
        net.integers(np.int8, *shape), scales, np.zeros(shape[axis], np.int8), axis=axis
    ), scales


@on_each_device
@BYTES
def test_qlinear_convolution_and_product_are_exact(dtype, device):
    net = Net()
    w = net.integers(np.int8, 10, 3, 3, 3) // 2, net.scales(10), np.zeros(10, np.int8)
    bias, result = net.integers(np.int16, 10).astype(np.int32), (net.scales(about=0.4), middle(net, dtype))
    conv = net.QLinearConv(
        *operand(net, dtype, 2, 6, 9, 8), *w, *result, bias, group=2, pads=[1, 0, 1, 2], strides=[2, 1]
    )
    matrix = net.integers(np.int8, 19, 7) // 2, net.scales(7), np.zeros(7, np.int8)
    model = net.check([conv, net.QLinearMatMul(*operand(net, dtype, 2, 5, 19), *matrix, *result)], device)
    assert product_types(model) == {"int16"}


@on_each_device
def test_run_time_zero_points(device):
    net = Net()
    x, scale, zero = net.DynamicQuantizeLinear(net.input(net.floats(1, 4, 6, 11) + 0.5), outputs=3)
    product = net.MatMulInteger(x, net.integers(np.uint8, 11, 9), zero, net.integers(np.uint8, 9))
    conv = net.ConvInteger(x, net.integers(np.uint8, 5, 4, 3, 3), zero, np.uint8(99), pads=[1] * 4)
    net.check([x, scale, zero, product, conv], device)


@on_each_device
def test_dynamic_quantisation_of_zeros(device):
    net = Net()
    net.check(net.DynamicQuantizeLinear(net.input(np.zeros(5, np.float32)), outputs=3), device)


@on_each_device
@BYTES
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "Gemm", "MatMul"])
def test_qdq_groups_multiply_integers(op, dtype, device):
    net = Net()
    shapes = {"Conv": (6, 8, 3, 3), "ConvTranspose": (8, 6, 2, 3), "Gemm": (6, 8), "MatMul": (8, 6)}
    stored, scale, zero = operand(net, dtype, *((2, 8, 7, 5) if "Conv" in op else (9, 8)))
    x, (w, scales) = net.DequantizeLinear(stored, scale, zero), weights(net, *shapes[op], axis=shapes[op].index(6))
    whole = net.DequantizeLinear(net.integers(np.int16, 6).astype(np.int32), scale * scales, axis=0)
    attrs = {"Gemm": {"transB": 1}, "ConvTranspose": {"strides": [2, 2]}}.get(op, {})
    results = []
    for bias in [[]] if op == "MatMul" else [[], [whole], [net.floats(6)]]:
        results.append(net.node(op, x, w, *bias, **attrs))
        results.append(net.QuantizeLinear(net.Relu(results[-1]), net.scales(), middle(net, dtype)))
    assert product_types(net.check(results, device, steps=1)) == {"int16"}


@on_each_device
def test_scales_along_the_summed_axis_stay_in_float(device):
    net = Net()
    x = net.DequantizeLinear(*operand(net, np.uint8, 4, 8))
    assert product_types(net.check(net.MatMul(x, weights(net, 8, 6, axis=0)[0]), device)) == {"float32"}


@on_each_device
def test_pools_and_movement_stay_on_bytes(device):
    net = Net()
    stored, *parameters = operand(net, np.uint8, 1, 4, 8, 8)
    x = net.MaxPool(net.Relu(net.DequantizeLinear(stored, *parameters)), kernel_shape=[3, 3], pads=[1] * 4)
    x = net.Resize(net.Concat(*net.Split(x, axis=1, num_outputs=2, outputs=2), axis=2), None, np.float32([1, 1, 2, 1]))
    model = net.check(net.QuantizeLinear(net.Flatten(net.Transpose(x)), *parameters), device)
    assert {node.output.dtype.name for node in primitives(model)} == {"uint8"}


@on_each_device
def test_a_concatenation_of_several_scales_joins_bytes(device):
    net = Net()
    parts = [net.DequantizeLinear(*operand(net, np.uint8, 1, channels, 5, 7)) for channels in (3, 16)]
    joined = net.Concat(*parts, net.input(net.floats(1, 2, 5, 7)), axis=1)
    model = net.check(net.QuantizeLinear(joined, np.float32(0.03), np.uint8(120)), device)
    assert [node.output.dtype.name for node in primitives(model) if node.op == "concat"] == ["uint8"]


@on_each_device
@BYTES
def test_qlinear_elementwise_and_pools(dtype, device):
    net = Net()
    a, b = operand(net, dtype, 2, 5, 6, 7), operand(net, dtype, 5, 1, 7)
    result, unit = (net.scales(about=0.03), middle(net, dtype)), (np.float32(1 / 256), dtype(np.iinfo(dtype).min))
    results = [
        net.microsoft("QLinearAdd", *a, *b, *result),
        net.microsoft("QLinearMul", *a, *b, *result),
        net.microsoft("QLinearSigmoid", *a, *unit),
        net.microsoft("QLinearLeakyRelu", *a, *result, alpha=0.2),
        net.microsoft("QLinearSoftmax", *a, *unit, axis=1, opset=13),
        net.microsoft("QLinearSoftmax", *a, *unit, axis=2, opset=11),
        net.microsoft("QLinearConcat", *result, *a, *operand(net, dtype, 2, 5, 1, 7), axis=2),
        net.microsoft("QLinearWhere", net.input(net.floats(6, 7) > 0), *a, *b, *result),
        net.microsoft("NhwcMaxPool", a[0], kernel_shape=[2, 3], strides=[2, 1]),
    ]
    for last in (0, 1):
        results.append(net.microsoft("QLinearGlobalAveragePool", *a, *result, channels_last=last))
        results.append(
            net.microsoft("QLinearAveragePool", *a, *result, kernel_shape=[3, 3], pads=[1] * 4, channels_last=last)
        )
    net.check(results, device, steps=1)


@on_each_device
def test_fused_integer_products(device):
    net = Net()
    (a, scale, zero), x = operand(net, np.uint8, 5, 12), net.input(net.floats(2, 5, 12))
    b, scales, zeros = net.integers(np.uint8, 12, 9), net.scales(9), net.integers(np.uint8, 9)
    bias = net.integers(np.int16, 9).astype(np.int32)
    results = [
        net.microsoft("QGemm", a, scale, zero, b.T, scales, zeros, bias, transB=1, alpha=0.5),
        net.microsoft("QGemm", a, scale, zero, b, scales, zeros, bias, np.float32(0.3), np.uint8(120)),
        net.microsoft("MatMulIntegerToFloat", a, b, scale, scales, zero, zeros, net.floats(9)),
        net.microsoft("DynamicQuantizeMatMul", x, b, scales, zeros, net.floats(9)),
        net.microsoft("MatMulInteger16", net.input(net.integers(np.int16, 3, 4) // 4), net.integers(np.int16, 4, 2)),
    ]
    net.check(results, device)


@on_each_device
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_matmul_n_bits(bits, zeros, device):
    net = Net()
    packed, zero = (
        net.integers(np.uint8, 6, 3, 2 * bits),
        net.integers(np.uint8, 6, -(-3 * bits // 8)) if zeros else None,
    )
    inputs = [net.input(net.floats(2, 3, 40)), packed, net.scales(6, 3), zero, None, net.floats(6)]
    net.check(net.microsoft("MatMulNBits", *inputs, K=40, N=6, bits=bits, block_size=16), device)


@on_each_device
def test_other_blockwise_weights(device):
    net = Net()
    x, rows = net.input(net.floats(3, 24)), net.input(np.array([[4, 0], [-1, 2]]))
    inputs, attrs = [x, net.integers(np.uint8, 60), net.scales(8)], {"K": 24, "N": 5, "block_size": 16}
    results = [net.microsoft("MatMulBnb4", *inputs, quant_type=kind, **attrs) for kind in (0, 1)]
    for zeros in (None, net.integers(np.uint8, 5, 2)):
        table = net.integers(np.uint8, 5, 24)
        results.append(net.microsoft("GatherBlockQuantized", table, rows, net.scales(5, 3), zeros, block_size=16))
    net.check(results, device)


def test_a_wrong_number_of_scales_is_refused():
    net = Net()
    model = net.model(net.DequantizeLinear(net.input(net.integers(np.int8, 2, 3)), net.scales(4)))
    with pytest.raises(strop.ModelError, match=r"parameters of \[3\], not \[4\]"):
        strop.load(model.SerializeToString())
