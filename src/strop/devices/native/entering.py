"""The record of a call that is bound to its sizes, and the code that enters a program with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from strop.devices.native.pacing import PACE, note_call
from strop.devices.native.pool import API, POOL, nanoseconds
from strop.devices.native.records import WORD, call_c
from strop.simd import Function, Pointer, Vec

# The pace follows these words, and then the value of each symbol.
CALL = IntEnum("CALL", "entry weights state pool", start=0)
DIMS = len(CALL) + len(PACE)


@dataclass
class Binding:
    """The sizes and addresses that one bound call has of its own. `words` are its record, which points into `keeps`."""

    words: list[int]
    keeps: object
    shapes: Sequence[tuple[int, ...]]  # of the inputs and the outputs
    arena_bytes: int
    pinned: Mapping[int, np.ndarray]  # inputs that must hold just these values
    into: bool  # whether an array, or `None`, follows the inputs for each output


def enter(call: Pointer, arena: Pointer, io: Pointer) -> Vec:
    """Run the entry without the GIL, on the pool or alone, and give its status."""
    fn, pool, pace = call.fn, call.load_pointer(CALL.pool, WORD), call + len(CALL)
    timed, alone, ticks = (pace + PACE.timed).load() > 0, (pace + PACE.alone).load() > 0, fn.var(0)
    chosen = "ptr " + fn.assign(f"select {alone}, {pool.load_pointer(POOL.alone)}, {pool}")
    thread = call_c(pool, API["PyEval_SaveThread"], returns="ptr")
    entry, weights, state = (call.load_pointer(field) for field in (CALL.entry, CALL.weights, CALL.state))
    with fn.when(timed):
        ticks.set(fn.target.clock(fn))
    status = fn.call(entry.name, weights, arena, state, io, call + DIMS, chosen, returns=np.int32)
    with fn.when(timed):
        note_call(pace, nanoseconds(pool, fn.target.clock(fn) - ticks.get()))
    call_c(pool, API["PyEval_RestoreThread"], thread)
    return status


def write_enter(fn: Function) -> None:
    fn.ret(enter(fn.pointer_parameter(WORD), fn.pointer_parameter(), fn.pointer_parameter()))
