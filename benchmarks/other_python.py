"""The models' times in another Python, such as Windows' under Wine, over those in this one."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from functools import partial
from statistics import geometric_mean

from support import catalog
from support.measure import markdown

import strop
from strop.tools.bench.timing import race
from strop.tools.text import duration

THREADS = (1, 2)


def serve() -> None:
    """Answer each line, of a model, its threads and seconds, with the time of a call."""
    calls = {}
    for line in sys.stdin:
        name, threads, seconds = line.split()
        if (name, threads) not in calls:
            (benchmark,) = (each for each in catalog.benchmarks(name) if each.name == name)
            model = strop.load(benchmark.path, threads=int(threads))
            calls = {(name, threads): partial(model.run, *benchmark.inputs(model.inputs))}
        print(race({"": calls[name, threads]}, float(seconds), 1)[""], flush=True)


def ask(server: subprocess.Popen[str], *words: object) -> float:
    assert server.stdin and server.stdout
    print(*words, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def compare(python: str, names: list[str], seconds: float, rounds: int) -> None:
    """The two take turns, and each one's best turn counts."""
    variables = os.environ | {"STROP_MODELS_DIR": str(catalog.models_folder())}
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)
    rows = []
    with start([sys.executable, __file__, "serve"]) as ours, start([python, __file__, "serve"]) as theirs:
        for benchmark in catalog.benchmarks(*names):
            assert benchmark.path.exists()  # which fetches it here
            times = []
            for threads in THREADS:
                turns = [
                    [ask(each, benchmark.name, threads, seconds) for each in (ours, theirs)] for _ in range(rounds)
                ]
                times.append([min(column) for column in zip(*turns)])
            rows.append((benchmark.name, times[0][0], [there / here for here, there in times]))
    table = [[name, duration(here), *(f"{ratio:.2f}" for ratio in ratios)] for name, here, ratios in rows]
    for title, summary in (("Geometric mean", geometric_mean), ("Worst", max)):
        table.append([title, "", *(f"{summary(column):.2f}" for column in zip(*(row[2] for row in rows)))])
    print(markdown(["Model", "Here, on one thread", *(f"There over here, on {count}" for count in THREADS)], table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the other Python's command, such as a launcher that .ci/hosts made")
    parser.add_argument("names", nargs="*", help="run only the models whose names contain one of these")
    parser.add_argument("--quick", action="store_true", help="only check that the script runs, and fill the caches")
    args = parser.parse_args()
    if args.python == "serve":
        serve()
    else:
        compare(args.python, args.names, *((0, 1) if args.quick else (0.08, 6)))
