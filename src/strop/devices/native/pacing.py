"""The choice, for each shape of a model, between the pool and the caller's thread alone. Results are the same.

Threads lose on a short call if they must be woken for it, share a core, or lie on distant cores, as a virtual machine's
may from one second to the next. So calls are timed, and the pool has an account: it is credited with what each call
saves over one alone, and charged with what it loses. When it is overdrawn, the pool rests for many times the loss.
"""

from __future__ import annotations

from enum import IntEnum

from strop.simd import Pointer, Vec, select

# `calls` are left in the present run, whose `least` time counts; `single` is that of the last run alone.
PACE = IntEnum("PACE", "timed alone calls least single credit rest", start=0)
FIRST_CALLS, CALLS_ALONE = 32, 4
# Times are in nanoseconds.
LONGEST = 3_000_000  # a call that is still worth trying alone
ALLOWANCE = 200_000  # for waking workers and filling their caches after a rest
MOST_CREDIT = 10_000_000  # one pause by the system changes nothing, and a lasting change is soon followed
RESTING, LONGEST_REST = 32, 1_000_000_000
NEVER = 2**62


def first_pace(threads: int) -> list[int]:
    first = {PACE.timed: threads > 1, PACE.alone: threads == 1, PACE.calls: FIRST_CALLS, PACE.least: NEVER}
    return [first.get(field, 0) for field in PACE]


def note_call(pace: Pointer, time: Vec) -> None:
    """Record how long a call took. Callers may race on the record, which at worst loses a call's time."""
    fn, (_, alone, calls, least, single, credit, rest) = pace.fn, ((pace + field).load() for field in PACE)
    least, calls, judged = least.min(time.max(1)), calls - 1, alone.equals(0) & (single > 0)

    def store(**fields: Vec | int) -> None:
        for name, value in fields.items():
            (pace + PACE[name]).store(value)

    def allowance(single: Vec) -> Vec:
        return single / 2 + ALLOWANCE

    with fn.when(judged):
        store(credit=(left := (credit + single - time).min(MOST_CREDIT)))
        with fn.when(left < 0):
            pause = ((allowance(single) - left) * RESTING).min(LONGEST_REST)
            store(alone=1, calls=CALLS_ALONE, least=NEVER, rest=pause)
    with fn.when(~judged):
        store(calls=calls, least=least, rest=rest - time)
        with fn.when((calls <= 0) & (rest <= time) & (alone > 0)):
            store(alone=0, single=least, credit=allowance(least))
        with fn.when((calls <= 0) & alone.equals(0)):
            short = select(least < LONGEST, least.like(1), 0)
            store(timed=short, alone=short, calls=CALLS_ALONE, least=NEVER)
