"""The choice, for each shape of a model, between the pool and the caller's thread alone. Results are the same.

Threads lose on a short call if they must be woken for it, or lie on distant cores, as a virtual machine's may from one
second to the next. So calls are timed, and the faster way is used.
"""

from __future__ import annotations

from strop.devices.layouts import PACE
from strop.simd import Pointer, Vec, select

FIRST_CALLS, CALLS = 32, 4  # in the first run of calls, and in later ones; the least time of a run counts
LONGEST = 8_000_000  # ticks of a call that is still worth trying alone
FORGETTING = 128  # the pool's time falls by one part in so many after each run alone, so that it is tried again
NEVER = 2**62


def first_pace(threads: int) -> list[int]:
    return [{PACE.left: FIRST_CALLS * (threads > 1), PACE.least: NEVER}.get(field, 0) for field in PACE]


def note_call(pace: Pointer, ticks: Vec) -> None:
    """The GIL guards the record."""
    fn, left, least = pace.fn, (pace + PACE.left).load() - 1, (pace + PACE.least).load().min(ticks.max(1))
    (pace + PACE.left).store(select(left > 0, left, CALLS))
    (pace + PACE.least).store(select(left > 0, least, NEVER))
    with fn.when(left <= 0):
        was_alone, before = (pace + PACE.alone).load() > 0, (pace + PACE.pool_ticks).load()
        pooled = select(was_alone, before - before / FORGETTING - 1, least)
        single = select(was_alone, least, (pace + PACE.alone_ticks).load())
        (pace + PACE.pool_ticks).store(pooled)
        (pace + PACE.alone_ticks).store(single)
        (pace + PACE.alone).store(((single - single / 16 < pooled) & (pooled < LONGEST)).to(ticks.dtype))
