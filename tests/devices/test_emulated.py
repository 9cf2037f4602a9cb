"""The emulated device, under wasmtime. suites/test_targets.py has what needs qemu."""

import numpy as np
import pytest

import strop
from strop.devices.emulated import EmulatedDevice
from strop.ir import Variable
from strop.operators import primitives as p
from strop.simd.targets import TARGETS


def test_state_dynamic_shapes_and_checks():
    total = Variable("total", np.array([100], np.int32))

    def accumulate(x):
        p.check(x >= 0, "negative")
        p.write_state(total, result := p.read_state(total) + p.reduce(x, "sum"))
        return result, x * 2

    model = strop.load(strop.trace(accumulate, strop.TensorType("int32", ("n",))), target="wasmsimd")
    for n, expected in ((3, 103), (41, 923)):
        assert [y.tolist() for y in model.run(np.arange(n, dtype=np.int32))] == [[expected], list(range(0, 2 * n, 2))]
    model.reset()
    assert model.run(np.ones(1, np.int32))[0] == 101
    with pytest.raises(strop.InputError, match="negative"):
        model.run(-np.ones(1, np.int32))


def test_errors_say_what_to_do(monkeypatch, tmp_path):
    with pytest.raises(strop.InputError, match="strop compile"):
        EmulatedDevice(TARGETS["avx512f"])
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(strop.InputError, match="install qemu-user"):
        EmulatedDevice(TARGETS["rvv"])
