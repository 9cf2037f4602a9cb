"""Two threads over one, by the mean time of a call: on idle cores, and beside a process that spins on one."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import geometric_mean

from support import catalog
from support.measure import arguments, markdown

import strop
from strop.tools.text import duration

SPIN = """
import os, sys, time
os.sched_setaffinity(0, map(int, sys.argv[1:]))
print(flush=True)
end = time.monotonic() + 60
while time.monotonic() < end:
    pass
"""


@contextmanager
def spinning(cores: Sequence[int]) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", SPIN, *map(str, cores)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield
        finally:
            process.kill()


def means(calls: Sequence[Callable[[], object]], seconds: float, rounds: int = 3) -> list[float]:
    """The calls take turns, and every call counts: the stalls are what is measured."""
    totals, counts = [0.0] * len(calls), [0] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            start = now = time.perf_counter()
            while now - start <= seconds / rounds:
                call()
                now, counts[i] = time.perf_counter(), counts[i] + 1
            totals[i] += now - start
    return [total / count for total, count in zip(totals, counts)]


if __name__ == "__main__":
    args, cores, rows = arguments(__doc__), sorted(os.sched_getaffinity(0))[:2], []
    os.sched_setaffinity(0, cores)
    seconds = 0 if args.quick else 0.5
    for benchmark in catalog.benchmarks(*args.names):
        models = [strop.load(benchmark.path, threads=threads) for threads in (1, 2)]
        calls = [partial(model.run, *benchmark.inputs(model.inputs)) for model in models]
        means(calls, 0)
        times = [means(calls, seconds / 2)]
        for allowed in (cores[-1:], cores):
            with spinning(allowed):
                times.append(means(calls, seconds))
        rows.append((benchmark.name, times[0][0], [two / one for one, two in times]))
    table = [[name, duration(one), *(f"{ratio:.2f}" for ratio in ratios)] for name, one, ratios in rows]
    for title, summary in (("Geometric mean", geometric_mean), ("Worst", max)):
        table.append([title, "", *(f"{summary(column):.2f}" for column in zip(*(row[2] for row in rows)))])
    print(markdown(["Model", "One thread", "Idle", "Beside a pinned process", "Beside a free one"], table))
