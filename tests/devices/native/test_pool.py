"""The pool, on tasks whose parts wait for each other, so that a wrong hand-off cannot pass by luck."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from strop.devices.native.bridge import bridge, call_words
from strop.devices.native.pool import PERIOD_BITS, clock_period
from strop.devices.native.records import atomic_load
from strop.simd import Function, Module, llvm
from strop.simd.targets import find_target

DONE, STUCK, GIVE_UP, STALLS, LOG = range(5)  # the context; the log has (runs, thread, follows) for each part


def write_task(fn):
    """Write a task for the pool.

    If it STALLS, a worker stays in its first part until all the others are done, and the caller lets it begin.
    """
    context, part, thread, follows = fn.pointer_parameter(np.int64), *(fn.parameter() for _ in range(3))
    stalls = (context + STALLS).load()

    def add(word):
        fn.assign(f"atomicrmw add {word}, i64 1 acq_rel")

    def wait(word, count):
        with fn.forever() as reached:
            fn.leave(reached, (atomic_load(context + word) >= count) | (atomic_load(context + GIVE_UP) > 0))

    with fn.when((stalls > 0) & (thread > 0)):
        add(context + STUCK)
        wait(DONE, stalls - 1)
    with fn.when((stalls > 0) & thread.equals(0)):
        wait(STUCK, 1)
    add(row := context + LOG + 3 * part)
    (row + 1).store(thread)
    (row + 2).store(follows)
    add(context + DONE)


@pytest.fixture(scope="module")
def run():
    write_task(fn := Function(find_target("host")))
    (module := Module(fn.target)).add(fn, "task", public=True)
    library, pool = llvm.Library(llvm.compile_object(str(module), fn.target), ["task"]), bridge().pool

    def run(context, threads, limit=64):
        pool.start_workers(threads - 1)
        parts = len(log := context[LOG:].reshape(-1, 3))
        call_words(pool.library["run"], pool.header(limit), library["task"], context.ctypes.data, parts, threads)
        return log.T

    return run


def test_every_part_runs_once_on_a_thread_that_was_asked_for(run):
    def check(seed):
        rng = np.random.default_rng(seed)
        threads, limit, parts = rng.integers(1, [65, 65, 300]).tolist()
        runs, thread, follows = run(np.zeros(LOG + 3 * parts, np.int64), threads, limit)
        assert (runs == 1).all() and thread.max() < min(threads, limit)
        assert not follows[0] and (thread[1:] == thread[:-1])[follows[1:] > 0].all()

    with ThreadPoolExecutor(3) as callers:
        assert len(list(callers.map(check, range(300)))) == 300


def test_the_caller_takes_the_parts_of_a_slow_worker(run):
    context = np.zeros(LOG + 3 * 8, np.int64)
    context[STALLS] = 8
    with ThreadPoolExecutor(1) as caller:
        try:
            _, thread, follows = caller.submit(run, context, 2).result(timeout=60)
        finally:
            context[GIVE_UP] = 1
    assert thread.tolist() == [0, 0, 0, 0, 1, 0, 0, 0]
    assert follows.tolist() == [0, 1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("hertz", [19_200_000, 24_000_000, 1_000_000_000, 4_500_000_000])
def test_the_clock_is_measured_although_the_thread_is_paused(hertz):
    time, pauses = [0], itertools.cycle([30, 30, 30, 30, 4_000_000, 30, 30, 30, 30, 30, 30, 30, 30])

    def now():
        time[0] += next(pauses)
        return time[0]

    period = clock_period(lambda: now() * hertz // 10**9, now)
    assert period / 2**PERIOD_BITS == pytest.approx(1e9 / hertz, rel=0.01)
