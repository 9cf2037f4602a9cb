"""Timing rival functions fairly on a machine that may be noisy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from timeit import Timer

SHORTEST_SAMPLE = 50e-6  # quicker calls are timed in groups, so that the clock's own cost does not count
ROUNDS = 9


def race(contestants: Mapping[str, Callable[[], object]], seconds: float = 1, rounds: int = ROUNDS) -> dict[str, float]:
    """Seconds a call for each contestant, from about `seconds` of calls to each.

    They take turns, so that all meet the same weather. Noise only ever adds time, so a contestant's figure is the
    median call of its best turn.
    """
    timers = {name: Timer(function) for name, function in contestants.items()}
    best = dict.fromkeys(timers, float("inf"))
    for _ in range(rounds):
        for name, timer in timers.items():
            _wait_for_idle_threads()
            best[name] = min(best[name], _turn(timer, seconds / rounds))
    return best


def _turn(timer: Timer, seconds: float) -> float:
    timer.timeit(1)  # wakes the contestant's threads and refills the caches
    end = time.perf_counter() + seconds
    first = timer.timeit(1)
    group = 1 + int(SHORTEST_SAMPLE / max(first, 1e-7))
    samples = [first] if group == 1 else []
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(timer.timeit(group) / group)
    return statistics.median(samples)


def _wait_for_idle_threads(pause: float = 0.005, most: int = 200) -> None:
    """Wait until this process's other threads rest.

    Thread pools spin for a while after a call, and would take cores from the next contestant.
    """
    for _ in range(most):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
