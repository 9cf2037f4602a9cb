import numpy as np
import pytest
from ort_oracle import Net, assert_alike, on_each_device, session

import strop


@on_each_device
@pytest.mark.parametrize("length", [None, 8, 100])
def test_dft(length, device):
    net = Net()
    real, both = net.input(net.floats(2, 12, 3, 1)), net.input(net.floats(2, 3, 12, 2))
    net.check([net.DFT(real, length, 1, onesided=1), net.DFT(both, length), net.DFT(both, length, inverse=1)], device)


@on_each_device
def test_mel_spectrogram_of_any_duration(device):
    net = Net()
    x = net.input(net.floats(1, 900, 1), [1, "samples", 1])
    power = net.ReduceSumSquare(net.STFT(x, 80, net.HannWindow(256), 256), [-1], keepdims=0)
    mel = net.MatMul(power, net.MelWeightMatrix(40, 256, 16000, np.float32(20), np.float32(7600)))
    windows = [net.node(f"{kind}Window", 9, periodic=way) for kind in ("Hamming", "Blackman") for way in (0, 1)]
    model = net.model([mel, *windows]).SerializeToString()
    loaded, oracle = strop.load(model, device=device), session(model)
    for samples in (256, 900, 1601):
        feed = {x: net.floats(1, samples, 1)}
        assert_alike(loaded.run(feed), oracle.run(None, feed))
    with pytest.raises(strop.InputError, match="frames of 256"):
        loaded.run(np.zeros((1, 100, 1), np.float32))
