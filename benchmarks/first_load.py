"""Seconds from `import strop` to the first result, in the working tree and in an older commit, taking turns.

It times the benchmark models that took the older commit over a second, and five large ones: with an empty cache; then
with new weights, and with another thread count, on the cache that this left; and warm. Last it compares steady speed.
"""

from __future__ import annotations

import argparse
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import geometric_mean, median

from support.commits import source_folder
from support.first_load_models import Case, large_cases, standard_cases
from support.measure import markdown, selected

from strop import system

# It prints the seconds to its first result, and then for each line that it reads, the seconds of its quickest call.
WORKER = """
import sys, time
start = time.perf_counter()
import pickle, strop
model = strop.load(sys.argv[1], threads=int(sys.argv[2]))
inputs = pickle.loads(open(sys.argv[3], "rb").read())
model.run(*inputs)
print(time.perf_counter() - start, flush=True)
for _ in sys.stdin:
    times = [time.perf_counter()]
    while times[-1] - times[0] < 0.05:
        model.run(*inputs)
        times.append(time.perf_counter())
    print(min(b - a for a, b in zip(times, times[1:])), flush=True)
"""
SLOW = 1.0  # seconds, from which a benchmark model counts
WARM_TURNS, STEADY_TURNS = 5, 9


@dataclass
class Row:
    """The seconds of the old first load, and the others as shares of the old."""

    old_cold: float
    cold: float
    new_weights: float
    other_threads: float
    warm: float
    steady: float


@dataclass
class Version:
    source: Path
    scratch: Path

    @contextmanager
    def running(self, path: Path, threads: int) -> Iterator[subprocess.Popen]:
        # pip leaves Python's bytecode compiled; an editable or uv install may not, so a first run writes it.
        variables = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": self.scratch.parent / "bytecode"}
        variables |= {"PYTHONPATH": self.source, "STROP_CACHE_DIR": self.scratch / "cache"}
        command = [sys.executable, "-c", WORKER, path, str(threads), self.scratch.parent / "inputs"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | variables, text=True, bufsize=1, **pipes) as worker:
            yield worker

    def first_result(self, path: Path, threads: int, cold: bool = False) -> float:
        if cold:
            shutil.rmtree(self.scratch / "cache", ignore_errors=True)
        with self.running(path, threads) as worker:
            return float(worker.stdout.readline())


def steady_ratio(old: Version, new: Version, path: Path, threads: int) -> float:
    def turn(worker: subprocess.Popen) -> float:
        print(file=worker.stdin)
        return float(worker.stdout.readline())

    with old.running(path, threads) as before, new.running(path, threads) as after:
        before.stdout.readline(), after.stdout.readline()
        return median(turn(after) / turn(before) for _ in range(STEADY_TURNS))


def measure(case: Case, old: Version, new: Version, args: argparse.Namespace, least: float) -> Row | None:
    """`None` if the old version's first load takes less than `least` seconds."""
    path, threads = case.path, args.threads
    (new.scratch.parent / "inputs").write_bytes(pickle.dumps(case.inputs))
    old_colds, new_colds = [], []
    for _ in range(args.rounds):
        old_colds.append(old.first_result(path, threads, cold=True))
        if min(old_colds) < least:
            return None
        new_colds.append(new.first_result(path, threads, cold=True))
    warms = [[version.first_result(path, threads) for version in (old, new)] for _ in range(WARM_TURNS)]
    old_warm, new_warm = map(min, zip(*warms))
    steady = steady_ratio(old, new, path, threads)
    with tempfile.TemporaryDirectory() as folder:
        new_weights = new.first_result(case.with_new_weights(Path(folder)), threads)
    other_threads = new.first_result(path, 1 if threads > 1 else 2)
    shares = [seconds / min(old_colds) for seconds in (min(new_colds), new_weights, other_threads)]
    return Row(min(old_colds), *shares, new_warm / old_warm, steady)


def report(rows: dict[str, Row]) -> None:
    heads = ["Model", "Old cold, s", "Cold", "New weights", "Other threads", "Warm", "Steady"]
    print(markdown(heads, [[name, *[f"{each:.2f}" for each in astuple(row)]] for name, row in rows.items()]), "\n")
    # For each column: the most that its geometric mean may be, and the most for any model.
    aims = {"cold": (1 / 3, 0.5), "new_weights": (0.2, None), "other_threads": (0.2, None)}
    for column, (most, most_each) in (aims | {"warm": (1.0, None), "steady": (1.02, None)}).items():
        shares = [getattr(row, column) for row in rows.values()]
        mean, worst = geometric_mean(shares), max(shares)
        verdict = "met" if mean <= most and worst <= (most_each or worst) else "MISSED"
        aim = f"{most:.2f}, and {most_each} for each" if most_each else f"{most:.2f}"
        print(f"- {column}: geometric mean {mean:.3f}, worst {worst:.2f}; the aim is {aim}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="c0a2803", help="a commit")
    parser.add_argument("--models", dest="names", nargs="+", help="parts of names; these count however quick they are")
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    parser.add_argument("--rounds", type=int, default=1, help="of cold loads, of which the quickest counts")
    args, standard, rows = parser.parse_args(), standard_cases(), {}
    with tempfile.TemporaryDirectory() as folder:
        scratches = [Path(folder, name) for name in ("old", "new")]
        for scratch in scratches:
            scratch.mkdir()
        old, new = (
            Version(source_folder(commit, str(each)), each) for commit, each in zip((args.old, None), scratches)
        )
        for name in ("tiny_kws_int8", "ppocr_cls_mobilenetv3"):  # both formats, for the bytecode
            case = standard[name]()
            Path(folder, "inputs").write_bytes(pickle.dumps(case.inputs))
            old.first_result(case.path, args.threads), new.first_result(case.path, args.threads)
        for name, make in selected(args, standard | large_cases()).items():
            if row := measure(make(), old, new, args, SLOW if name in standard and not args.names else 0):
                rows[name] = row
    report(rows)


if __name__ == "__main__":
    main()
