"""Time the working tree against a commit, in turns on one core, and check that their outputs agree.

It fails if a model is more than 3% slower, or if its outputs differ by more than its precision explains.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from support.catalog import Benchmark, benchmarks
from support.commits import source_folder
from support.measure import markdown
from support.transformer_files import MODELS, exported

import strop
from strop.tools.bench.timing import race
from strop.tools.text import duration

SLOWEST = 0.97
DIFFERENCES = {32: 1e-4, 16: 1e-2, 8: 0.2}  # the length of the difference, over that of the output
loaded: dict[str, Callable[[], list[np.ndarray]]] = {}  # in each worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", help="parts of benchmark models' names, or exported ones such as vit_f32")
    parser.add_argument("--precision", type=int, nargs="+", default=[32], help="below 32, only float models run")
    parser.add_argument("--target", default="host")
    parser.add_argument("--turns", type=int, default=9, help="of about 20 ms for each side")
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    failures = []
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(commit)) for commit in (args.commit, None)]
        for precision in args.precision:
            models = [model for model in chosen(args.names) if precision == 32 or not model.quantized]
            failures += compare(workers, models, precision, args)
    sys.exit("\n".join(failures) or print("No model is more than 3% slower, and the outputs agree."))


def chosen(names: list[str]) -> list[Benchmark]:
    exports = [name for name in names if name.rpartition("_")[0] in MODELS]
    return benchmarks(*names) + [exported(name) for name in exports]


@contextmanager
def worker(commit: str | None) -> Iterator[ProcessPoolExecutor]:
    """A process that imports that commit's strop. A spawned process inherits `sys.path`."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        sys.path.insert(0, folder := str(source_folder(commit, scratch)))
        assert pool.submit(package_file).result().startswith(folder)
        sys.path.pop(0)
        yield pool


def compare(workers: list[ProcessPoolExecutor], models: list[Benchmark], precision: int, args: Any) -> list[str]:
    """Prints a table, and returns the failures. A ratio is the median over pairs of neighbouring turns."""
    rows, ratios, failures = [], [], []
    for model in models:
        old, new = (each.submit(load, model, precision, args.target).result() for each in workers)
        difference = max(map(relative_difference, new, old))
        turns = [[each.submit(turn).result() for each in workers] for _ in range(args.turns)]
        ratios.append(median(before / after for before, after in turns))
        times = [duration(min(side)) for side in zip(*turns)]
        rows.append([model.name, *times, f"{ratios[-1]:.3f}x", f"{difference:.1e}"])
        if ratios[-1] < SLOWEST:
            failures.append(f"{model.name} is slower at {precision} bits")
        if not difference <= DIFFERENCES[precision]:
            failures.append(f"{model.name} disagrees at {precision} bits")
    rows.append(["Geometric mean", "", "", f"{geometric_mean(ratios):.3f}x", ""])
    heads = [f"{precision} bits, {args.target}", args.commit, "This tree", "Speed", "Difference"]
    print(markdown(heads, rows), end="\n\n", flush=True)
    return failures


def relative_difference(got: np.ndarray, expected: np.ndarray) -> float:
    expected = expected.astype(float)
    return float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1))


def package_file() -> str:
    return strop.__file__


def load(model: Benchmark, precision: int, target: str) -> list[np.ndarray]:
    """Keeps the model for `turn`, and returns its outputs."""
    compiled = strop.load(model.path, threads=1, precision=precision, target=target)
    loaded["run"] = partial(compiled.run, *model.inputs(compiled.inputs))
    return loaded["run"]()


def turn() -> float:
    return race(loaded, seconds=0.02, rounds=1)["run"]


if __name__ == "__main__":
    main()
