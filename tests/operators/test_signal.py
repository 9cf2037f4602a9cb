import numpy as np
import pytest

import strop
from strop.operators.layers import signal

DEVICES = ["reference", "native"]


def rfft(x):
    return signal.fft(x, count=x.shape[-1] // 2 + 1)


def run(function, *arrays, device):
    return strop.load(strop.trace(function, *arrays), device=device).run(*arrays)


def assert_close(got, wanted):
    """Each bin is right to its own last place, however loud the others are."""
    np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-13 * np.abs(wanted).max())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [1, 2, 7, 64, 67, 75, 400, 512, 521, 37 * 41, 4096])
def test_every_transform_matches_numpy(length, device):
    a, b = np.random.default_rng(length).standard_normal((2, 3, length), np.float32)
    a[0], b[0], a[1] = 0.3, 0, np.cos(np.arange(length) * 2 * np.pi * 3 / length)

    def transforms(a, b):
        return [*signal.fft(a, b), *signal.fft(a, b, inverse=True), *rfft(a), signal.irfft(a, b, length)]

    *pairs, restored = run(transforms, a, b, device=device)
    z = a.astype(np.float64) + 1j * b
    for real, imaginary, wanted in zip(pairs[::2], pairs[1::2], [np.fft.fft(z), np.fft.ifft(z), np.fft.rfft(z.real)]):
        assert_close(real + 1j * imaginary, wanted)
    assert_close(restored, np.fft.irfft(z, length))


def test_a_long_transform_takes_few_products():
    graph = strop.trace(rfft, np.zeros((1, 512), np.float32))
    products = [node.output.size * node.inputs[0].shape[-1] for node in graph.nodes if node.op == "contract"]
    assert sum(products) < 512 * 514 / 7
