"""Ensembles of 500 trees through `InferenceSession`, beside ONNX Runtime: one row, 10,000 rows, and a cold load."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import make_regression
from sklearn.ensemble import RandomForestRegressor
from support.measure import arguments, markdown, selected, timed

from strop.compat import onnxruntime as drop_in
from strop.tools.text import duration

FEATURES, TRAINING_ROWS, ROWS = 30, 3000, 10_000
DECLARED = [("X", FloatTensorType([None, FEATURES]))]
COLD_LOAD = """
import sys, time
start = time.perf_counter()
import strop
strop.load(sys.argv[1])
print(time.perf_counter() - start)
"""


def by_xgboost(count: int, x: np.ndarray, y: np.ndarray) -> Any:
    model = xgboost.XGBRegressor(n_estimators=count, learning_rate=0.05, n_jobs=1).fit(x, y)
    return onnxmltools.convert_xgboost(model, initial_types=DECLARED)


def by_lightgbm(count: int, x: np.ndarray, y: np.ndarray) -> Any:
    model = lightgbm.LGBMClassifier(n_estimators=count, learning_rate=0.03, n_jobs=1, verbose=-1).fit(
        x, np.where(y > 0, 1, 0)
    )
    return onnxmltools.convert_lightgbm(model, initial_types=DECLARED)


def by_sklearn(count: int, x: np.ndarray, y: np.ndarray) -> Any:
    model = RandomForestRegressor(count, max_features=3, max_samples=0.5, random_state=0).fit(x, y)
    return skl2onnx.to_onnx(model, x[:1])


CASES = {"XGBoost regressor": by_xgboost, "LightGBM classifier, with ZipMap": by_lightgbm, "Random forest": by_sklearn}


def caller(runtime: Any, path: Path, threads: int) -> Callable[[list[np.ndarray]], Callable[[], object]]:
    """Gives a call that takes these inputs in turn."""
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    run = runtime.InferenceSession(path, options).run
    return lambda inputs: partial(next, map(partial(run, None), cycle([{"X": x} for x in inputs])))


if __name__ == "__main__":
    args = arguments(__doc__)
    x, y = make_regression(TRAINING_ROWS + ROWS, FEATURES, n_informative=20, noise=20, random_state=0)
    training, table = np.split(x.astype(np.float32), [TRAINING_ROWS])
    # On one row that never changes, the CPU learns ONNX Runtime's branches by heart.
    loads = [("1 row, a new one each call", 1, list(table[:1000, None])), ("1 row, always the same", 1, [table[:1]])]
    loads += [(f"{ROWS:,} rows, 1 thread", 1, [table]), (f"{ROWS:,} rows, 2 threads", 2, [table])]
    times, colds = [], []
    for name, train in selected(args, CASES).items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trees.onnx")
            path.write_bytes(train(5 if args.quick else 500, training, y[:TRAINING_ROWS]).SerializeToString())
            cold = subprocess.check_output(
                [sys.executable, "-c", COLD_LOAD, path], env=os.environ | {"STROP_CACHE_DIR": folder}
            )
            colds.append([name, f"{path.stat().st_size / 1e6:.3g} MB", duration(float(cold))])
            callers = {n: {each.__name__: caller(each, path, n) for each in (drop_in, onnxruntime)} for n in (1, 2)}
        for load, threads, inputs in loads:
            ours, theirs = timed(args, {runtime: call(inputs) for runtime, call in callers[threads].items()})
            times.append([name, load, duration(ours), duration(theirs), f"{theirs / ours:.1f}x"])
    print(markdown(["Model", "Input", "strop", "ONNX Runtime", "Speed-up"], times), end="\n\n")
    print(markdown(["Model", "File", "Cold load"], colds))
