"""The threads that all models share. They are generated code, and never hold the GIL.

A caller gives each thread a range of a task's parts. A thread works through its range from the front, so that it meets
the rows that it wrote in the layer before, and then takes parts from the back of the others' ranges. So a worker that
is slow, asleep or without a core holds nothing up, unless the system pauses it inside a part. To keep that rare, a
worker offers its core between tasks: a thread that wants the core gets it while the worker holds no part.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np

from strop import system
from strop.devices.native.records import (
    WORD,
    address,
    atomic_load,
    atomic_store,
    call_c,
    compare_exchange,
    exchange,
    function_address,
    python_function,
)
from strop.simd import Function, Index, Pointer, Var, Vec, select
from strop.simd.function import index_min
from strop.simd.llvm import Library
from strop.storage.memory import aligned_bytes

# A header starts with the two functions that an entry calls. There is one for each limit on threads, which counts only
# the workers within it; `alone` is the address of the one that has none.
POOL = IntEnum("POOL", "run cancelled workers alone slots period offer_core", start=0)
FUNCTIONS = (
    "PyThread_acquire_lock", "PyThread_release_lock", "PyEval_SaveThread", "PyEval_RestoreThread",
    "PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals",
)  # fmt: skip
API = {name: len(POOL) + i for i, name in enumerate(FUNCTIONS)}
POOL_WORDS = 16

# A slot for each thread. The first is the caller's, and is IDLE while the pool is free. `range` is the next part in its
# low half, and the end in its high half.
SLOT = IntEnum("SLOT", "state range task context thieves thread lock pool", start=0)
SLOT_WORDS = 16  # two cache lines, since cores fetch them in pairs
IDLE, POSTED, RUNNING, SLEEPING = range(4)
MOST_THREADS = 256

SPIN_NS = 100_000  # long enough to bridge small layers, and then a worker sleeps
OFFER_NS, IDLE_OFFER_NS = 200_000, 10_000  # between a worker's offers of its core, and between an idle one's
PERIOD_BITS = 16  # `period` is the nanoseconds in 2**16 ticks of the target's clock


class Pool:
    def __init__(self, library: Library) -> None:
        self.library, self.lock = library, threading.Lock()
        self.headers = aligned_bytes(8 * POOL_WORDS * MOST_THREADS, zeroed=True).view(WORD).reshape(-1, POOL_WORDS)
        self.slots = aligned_bytes(8 * SLOT_WORDS * MOST_THREADS, zeroed=True).view(WORD).reshape(-1, SLOT_WORDS)
        self.first, self.workers = address(self.headers), 0
        self.headers[:, [POOL.run, POOL.cancelled, POOL.alone]] = library["run"], library["cancelled"], self.first
        self.headers[:, [POOL.slots, POOL.offer_core]] = address(self.slots), function_address(system.yield_function())
        self.headers[:, list(API.values())] = [function_address(python_function(name)) for name in API]
        python_function("Py_IncRef", None, ctypes.py_object)(self)  # workers may still spin while Python shuts down
        system.at_fork(after_in_child=self._restart)

    def header(self, threads: int) -> int:
        """The address that an entry takes as its pool, to run on at most so many threads."""
        return self.first + 8 * POOL_WORDS * (min(threads, MOST_THREADS) - 1)

    def start_workers(self, count: int) -> None:
        """Have at least `count` workers. They sleep when there is nothing to do."""
        with self.lock:
            if count and not self.headers[0, POOL.period]:
                self.headers[:, POOL.period] = clock_period(ctypes.PYFUNCTYPE(ctypes.c_int64)(self.library["ticks"]))
            for thread in range(self.workers + 1, min(count + 1, MOST_THREADS)):
                slot = self.slots[thread]
                lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)()
                python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
                slot[[SLOT.thread, SLOT.lock, SLOT.pool]] = thread, lock, self.first
                start = python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
                if start(self.library["work"], address(slot)) == -1:
                    break  # the threads that there are share the parts
                self.headers[thread:, POOL.workers] = self.workers = thread

    def _restart(self) -> None:
        """Start afresh in a forked child, which has none of its parent's threads."""
        workers, self.lock = self.workers, threading.Lock()
        self.headers[:, POOL.workers] = self.slots[:] = self.workers = 0
        self.start_workers(workers)


def clock_period(ticks: Callable[[], int], now: Callable[[], int] = time.perf_counter_ns) -> int:
    """Measure the clock, whose rate is anything from 1 MHz to several GHz."""

    def reading() -> tuple[int, int]:
        """The time and the ticks, from the least disturbed of a few tries."""
        before, count, after = min(((now(), ticks(), now()) for _ in range(4)), key=lambda each: each[2] - each[0])
        return (before + after) // 2, count

    first = last = reading()
    while last[0] - first[0] < 100_000:
        last = reading()
    return max((last[0] - first[0] << PERIOD_BITS) // max(last[1] - first[1], 1), 1)


def nanoseconds(pool: Pointer, ticks: Vec) -> Vec:
    return ticks * (pool + POOL.period).load() >> PERIOD_BITS


def write_ticks(fn: Function) -> None:
    fn.ret(fn.target.clock(fn))


def write_cancelled(fn: Function) -> None:
    """Run Python's signal handlers; nonzero if one raised."""
    pool = fn.pointer_parameter(WORD)
    held = call_c(pool, API["PyGILState_Ensure"], returns=np.int32)
    raised = call_c(pool, API["PyErr_CheckSignals"], returns=np.int32)
    call_c(pool, API["PyGILState_Release"], held)
    fn.ret(raised)


def write_run(fn: Function) -> None:
    """`run(pool, task, context, parts, threads)`. A caller that finds the pool busy does every part itself."""
    pool, task, context = fn.pointer_parameter(WORD), fn.pointer_parameter(), fn.pointer_parameter()
    parts, threads = fn.parameter(), index_min(fn.parameter(), atomic_load(pool + POOL.workers) + 1)
    with fn.when(fn.index(threads) > 1), fn.when(compare_exchange(_slot(pool, 0), IDLE, RUNNING)):
        _share(pool, task, context, parts, fn.index(threads))
        atomic_store(_slot(pool, 0), IDLE)
        fn.ret()
    for part in fn.loop(parts):
        fn.call(task.name, context, part, 0, index_min(part, 1))


def _share(pool: Pointer, task: Pointer, context: Pointer, parts: Vec, threads: Vec) -> None:
    fn = pool.fn
    # With one part each, only the caller takes others': it is the one thread that is sure to be awake.
    thieves = select(parts > threads, threads, 1)
    for thread in fn.loop(threads):
        slot = _slot(pool, thread)
        slot.store_pointer(SLOT.task, task)
        slot.store_pointer(SLOT.context, context)
        (slot + SLOT.thieves).store(thieves)
        atomic_store(slot + SLOT.range, parts * thread / threads | parts * (thread + 1) / threads << 32)
        with fn.when(fn.index(thread) > 0), fn.when(exchange(slot, POSTED).equals(SLEEPING)):
            call_c(pool, API["PyThread_release_lock"], slot.load_pointer(SLOT.lock))
    _take_parts(pool, _slot(pool, 0), threads)
    for thread in fn.loop(threads, 1):
        slot = _slot(pool, thread)
        with fn.when(atomic_load(slot).equals(POSTED)):
            compare_exchange(slot, POSTED, IDLE)
        with fn.when(atomic_load(slot).equals(RUNNING)):
            offered = fn.var(fn.target.clock(fn))
            with fn.forever() as finished:
                fn.target.pause(fn)
                fn.leave(finished, atomic_load(slot).differs(RUNNING))
                _offer_core(pool, offered, SPIN_NS)  # the worker may be waiting for this very core


def write_work(fn: Function) -> None:
    """Write the loop that each worker thread runs."""
    slot = fn.pointer_parameter(WORD)
    pool, worked, offered = slot.load_pointer(SLOT.pool, WORD), *(fn.var(fn.target.clock(fn)) for _ in range(2))
    with fn.forever():
        with fn.when(atomic_load(slot).equals(POSTED)), fn.when(compare_exchange(slot, POSTED, RUNNING)):
            _take_parts(pool, slot, (slot + SLOT.thieves).load())
            atomic_store(slot, IDLE)
            worked.set(fn.target.clock(fn))
        _offer_core(pool, offered, select(_has_passed(pool, worked, IDLE_OFFER_NS), fn.index(IDLE_OFFER_NS), OFFER_NS))
        fn.target.pause(fn)
        with fn.when(_has_passed(pool, worked, SPIN_NS)), fn.when(compare_exchange(slot, IDLE, SLEEPING)):
            call_c(pool, API["PyThread_acquire_lock"], slot.load_pointer(SLOT.lock), "i32 1", returns=np.int32)
            for moment in (worked, offered):
                moment.set(fn.target.clock(fn))


def _take_parts(pool: Pointer, own: Pointer, threads: Vec) -> None:
    """Do what is left in the ranges of so many threads, beginning with one's own."""
    fn, thread = pool.fn, (own + SLOT.thread).load()
    task, context = own.load_pointer(SLOT.task), own.load_pointer(SLOT.context)
    following = fn.var(-1)
    for step in fn.loop(threads, runs=True):
        other, stealing = thread + step, fn.index(step) > 0
        other = select(stealing & (other >= threads), other - threads, other)
        for part in _claimed(_slot(pool, other) + SLOT.range, stealing):
            fn.call(task.name, context, part, thread, part.equals(following.get()).to(WORD))
            following.set(part + 1)


def _claimed(word: Pointer, from_back: Vec) -> Iterator[Vec]:
    """A loop over the parts of a range that this thread wins."""
    fn = word.fn
    with fn.forever() as empty:
        seen = atomic_load(word)
        first, end = seen & 0xFFFFFFFF, seen >> 32
        fn.leave(empty, first >= end)
        with fn.when(compare_exchange(word, seen, select(from_back, seen - (1 << 32), seen + 1))):
            yield select(from_back, end - 1, first)


def _slot(pool: Pointer, thread: Index) -> Pointer:
    return pool.load_pointer(POOL.slots, WORD) + thread * SLOT_WORDS


def _has_passed(pool: Pointer, since: Var, duration: Index) -> Vec:
    """Whether so much time has passed. The clock of another core may be behind, which counts as a long time."""
    return abs(nanoseconds(pool, pool.fn.target.clock(pool.fn) - since.get())) > duration


def _offer_core(pool: Pointer, last: Var, interval: Index) -> None:
    with pool.fn.when(_has_passed(pool, last, interval)):
        call_c(pool, POOL.offer_core, returns=np.int32)
        last.set(pool.fn.target.clock(pool.fn))
