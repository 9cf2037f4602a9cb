"""The choice between the pool and one thread, on made-up times in nanoseconds."""

import itertools

import numpy as np
import pytest

from strop.devices.native.bridge import call_words
from strop.devices.native.pacing import LONGEST, PACE, first_pace, note_call
from strop.simd import Function, Module, llvm
from strop.simd.targets import find_target


@pytest.fixture
def calls():
    """A function that makes calls whose times in the pool go round a list. It gives their mean over a call's alone."""
    fn, pace = Function(find_target("host")), np.array(first_pace(2), np.int64)
    note_call(fn.pointer_parameter(np.int64), fn.parameter())
    (module := Module(fn.target)).add(fn, "note", public=True)
    library = llvm.Library(llvm.compile_object(str(module), fn.target), ["note"])

    def run(count, pooled, alone=400_000):
        times, pooled = [], itertools.cycle(pooled)
        for _ in range(count):
            times.append(alone if pace[PACE.alone] else next(pooled))
            if pace[PACE.timed]:
                call_words(library["note"], pace.ctypes.data, times[-1])
        return np.mean(times) / alone

    return run


def test_the_faster_way_is_followed_as_it_changes(calls):
    assert calls(1000, [200_000]) < 0.51
    assert 1 < calls(2000, [900_000]) < 1.05
    calls(100, [200_000])
    assert calls(1000, [200_000]) == 0.5


def test_one_slow_call_changes_nothing(calls):
    calls(100, [200_000])
    calls(1, [7_000_000])
    assert calls(100, [200_000]) == 0.5


def test_the_mean_counts_where_most_calls_gain_and_some_stall(calls):
    calls(100, stalling := [200_000] * 7 + [4_000_000])
    assert calls(5000, stalling) < 1.05


def test_long_calls_are_never_tried_alone(calls):
    assert calls(200, [LONGEST], alone=1) == LONGEST
