"""Block-quantised weights agree with ONNX Runtime, and stay as small as they are in the file."""

import ml_dtypes
import numpy as np
import pytest
from ort_oracle import Net, on_each_device, session

import strop
from strop.codegen.generate import generate
from strop.passes.decompose import decompose
from strop.simd.targets import find_target

N, K = 96, 256


def assert_compact(model, bits):
    packed = generate(decompose(model.graph).graph, find_target("host")).weights
    assert packed.nbytes < N * K * (bits / 8 + 0.3)


@on_each_device
@pytest.mark.parametrize(("bits", "level"), [(2, 0), (4, 0), (4, 4), (8, 4)])
@pytest.mark.parametrize("zeros", [False, True])
def test_mat_mul_n_bits(device, bits, level, zeros):
    net = Net()
    codes, scales = net.integers(np.uint8, N, K // 32, 4 * bits), net.scales(N, K // 32)
    operands = [codes, scales, net.integers(np.uint8, N, K // 32 * bits // 8) if zeros else None]
    x = net.input(net.floats(2, 7, K), ["b", "n", K])
    y = net.microsoft("MatMulNBits", x, *operands, K=K, N=N, bits=bits, block_size=32, accuracy_level=level)
    assert_compact(net.check(y, device), bits)


@on_each_device
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize("axis", [0, 1])
def test_dequantize_linear_before_a_product(device, dtype, axis):
    net, span = Net(), ml_dtypes.iinfo(dtype)
    codes, zeros = (net.rng.integers(span.min, span.max + 1, (N, size)).astype(dtype) for size in (K - 8, K // 64))
    operands = [each if axis else each.T for each in (codes, net.scales(N, K // 64), zeros)]
    weights = net.DequantizeLinear(*operands, axis=axis, block_size=64)
    y = net.Gemm(net.input(net.floats(5, K - 8)), weights, net.floats(N), transB=axis)
    assert_compact(net.check(y, device), span.bits)


@on_each_device
def test_an_embedding_that_is_tied_to_the_last_layer(device):
    net = Net()
    codes, scales = net.integers(np.uint8, N, K // 32, 16), net.scales(N, K // 32)
    ids = net.input(np.array([[0, 95, -2, 40]]))
    rows = net.microsoft("GatherBlockQuantized", codes.reshape(N, -1), ids, scales, block_size=32, bits=4)
    y = net.microsoft("MatMulNBits", rows, codes, scales, K=K, N=N, bits=4, block_size=32)
    assert_compact(net.check([rows, y], device), 4)


def test_they_can_be_written_in_another_format(tmp_path):
    net = Net()
    operands = net.input(net.floats(3, K)), net.integers(np.uint8, N, K // 32, 16), net.scales(N, K // 32)
    model = net.check(net.microsoft("MatMulNBits", *operands, K=K, N=N, block_size=32), "native")
    strop.save(model, tmp_path / "m.tflite")
    np.testing.assert_allclose(strop.load(tmp_path / "m.tflite").run(net.feed), model.run(net.feed), atol=1e-4)


@pytest.mark.parametrize("shape", [(K,), (0, K), (3, 1, K)])
def test_any_rows_and_an_open_depth(shape):
    net = Net()
    x = net.input(net.floats(*shape), [f"d{axis}" for axis in range(len(shape))])
    operands = x, net.integers(np.uint8, N, K // 128, 64), net.scales(N, K // 128)
    y = net.microsoft("MatMulNBits", *operands, K=K, N=N, block_size=128, accuracy_level=4)
    data = net.model(y).SerializeToString()
    (got,), (expected,) = strop.load(data).run(net.feed), session(data).run(None, net.feed)
    np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)
