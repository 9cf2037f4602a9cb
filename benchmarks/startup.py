"""Time from `import strop` to the first result, with an empty cache and a warm one, and the time of `strop --help`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile

from support.catalog import Benchmark, benchmarks
from support.measure import arguments, markdown, stopwatch

import strop
from strop.tools.text import duration

FIRST_RESULT = """
import json, sys, time
path, inputs = sys.argv[1], json.loads(sys.argv[2])
start = time.perf_counter()
import strop
model = strop.load(path)
loaded = time.perf_counter()
import numpy as np
model.run(*[np.full(*array) for array in inputs])
print(loaded - start, time.perf_counter() - start)
"""


def first_results(model: Benchmark) -> list[float]:
    """Seconds until the model is loaded and until it has run: cold, then warm."""
    inputs = [(x.shape, x.flat[0].item(), x.dtype.name) for x in model.inputs(strop.load(model.path).inputs)]
    command = [sys.executable, "-c", FIRST_RESULT, model.path, json.dumps(inputs)]
    with tempfile.TemporaryDirectory() as cache:
        runs = [subprocess.check_output(command, env=os.environ | {"STROP_CACHE_DIR": cache}) for _ in range(2)]
    return [float(seconds) for run in runs for seconds in run.split()]


if __name__ == "__main__":
    args = arguments(__doc__)
    repeats = range(2 if args.quick else 4)
    # pip leaves Python's bytecode compiled; an editable or uv install may not, so the first repeat writes it.
    bytecode = tempfile.TemporaryDirectory()
    os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode.name)
    rows = [
        [model.name, *(duration(min(column)) for column in zip(*[first_results(model) for _ in repeats]))]
        for model in benchmarks(*args.names or (["tiny_ad"] if args.quick else ["mobilenet_v2", "minilm"]))
    ]
    print(markdown(["Model", "Cold load", "Cold first result", "Warm load", "Warm first result"], rows))
    helps = [stopwatch(subprocess.check_output, [sys.executable, "-m", "strop", "--help"]) for _ in repeats]
    print(f"\nstrop --help: {duration(min(helps))}")
