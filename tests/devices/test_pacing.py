"""The choice between the pool and one thread, on made-up times."""

import ctypes

import numpy as np
import pytest

from strop.devices.layouts import PACE
from strop.devices.pacing import LONGEST, first_pace, note_call
from strop.simd import Function, Module, llvm
from strop.simd.targets import find_target


@pytest.fixture
def calls():
    """A function that makes calls which take so many ticks in each way, and gives the share that ran alone."""
    fn, pace = Function(find_target("host")), np.array(first_pace(2), np.int64)
    note_call(fn.pointer_parameter(np.int64), fn.parameter())
    (module := Module(fn.target)).add(fn, "note", public=True)
    library = llvm.Library(llvm.compile_object(str(module), fn.target), ["note"])

    def run(count, pooled, alone):
        note, modes = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["note"]), []
        for _ in range(count):
            modes.append(pace[PACE.alone])
            note(pace.ctypes.data, alone if modes[-1] else pooled)
        return np.mean(modes)

    return run


def test_the_faster_way_is_followed_as_it_changes(calls):
    assert calls(1000, pooled=500_000, alone=900_000) < 0.01
    assert 0.97 < calls(2000, pooled=2_000_000, alone=900_000) < 1
    calls(500, pooled=500_000, alone=900_000)
    assert calls(1000, pooled=500_000, alone=900_000) == 0


def test_one_slow_call_changes_nothing(calls):
    calls(100, pooled=500_000, alone=900_000)
    assert calls(1, pooled=7_000_000, alone=900_000) + calls(100, pooled=500_000, alone=900_000) == 0


def test_long_calls_are_never_tried_alone(calls):
    assert calls(200, pooled=LONGEST, alone=1) == 0
