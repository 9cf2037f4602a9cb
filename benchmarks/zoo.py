"""Architectures exported afresh with random weights and open sizes, each run at six sizes beside the format's runtime.

An export passes if all results agree and nothing compiles after its second call. STROP_TENSORFLOW_PYTHON names an
interpreter that has TensorFlow, for the TFLite exports.
"""

from __future__ import annotations

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from support.catalog import models_folder
from support.measure import arguments, markdown, markdown_row, selected, stopwatch
from zoo_models import transformers_models

import strop
from strop.tools.verify.compare import difference

CALLS = 6
ROUNDS = 7
HERE = Path(__file__).parent
Run = Callable[..., Sequence[np.ndarray]]


def files() -> dict[str, Path]:
    """Every export, by name. The lists are read as text, since importing them takes a framework."""
    folder, sources = models_folder() / "zoo", HERE / "zoo_models"
    folder.mkdir(exist_ok=True)
    plain = re.findall(r"^class (\w+)", (sources / "torch_models.py").read_text(), re.MULTILINE)
    keras = re.findall(r"^@model.*\ndef (\w+)", (sources / "keras_models.py").read_text(), re.MULTILINE)
    names = [
        f"{name.lower()}.{way}.onnx" for name in [*transformers_models.MODELS, *plain] for way in ("script", "dynamo")
    ]
    return {Path(name).stem: folder / name for name in [*names, *[f"{name}.keras.tflite" for name in keras]]}


def export(paths: Sequence[Path]) -> None:
    """Make those that have not been tried yet."""
    tensorflow = os.environ.get("STROP_TENSORFLOW_PYTHON", sys.executable)
    for suffix, python, module in [(".onnx", sys.executable, "torch_export"), (".tflite", tensorflow, "keras_models")]:
        missing = [
            path
            for path in paths
            if path.suffix == suffix and not any(path.with_suffix(end).exists() for end in (".npz", ".failed"))
        ]
        if missing:
            command = [python, "-m", f"zoo_models.{module}", *[path.resolve() for path in missing]]
            subprocess.run(
                command, cwd=HERE, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
            )


def open_peer(path: Path) -> Run:
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(path, options)
        return lambda *arrays: session.run(None, {f"x{i}": array for i, array in enumerate(arrays)})
    from ai_edge_litert.interpreter import Interpreter

    peer = Interpreter(str(path), num_threads=1)
    inputs, outputs = (
        [each["index"] for each in side] for side in (peer.get_input_details(), peer.get_output_details())
    )

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        for index, array in zip(inputs, arrays):
            peer.resize_tensor_input(index, array.shape, strict=True)
        peer.allocate_tensors()
        for index, array in zip(inputs, arrays):
            peer.set_tensor(index, array)
        peer.invoke()
        return [peer.get_tensor(index) for index in outputs]

    return run


def accepted(path: Path) -> list[tuple[list[np.ndarray], Sequence[np.ndarray]]]:
    """The first inputs that the format's runtime takes, with its results."""
    calls: dict[str, list[np.ndarray]] = {}
    for key, array in np.load(path.with_suffix(".npz")).items():
        calls.setdefault(key.split()[0], []).append(array)
    found = []
    for arrays in calls.values():
        try:
            found.append((arrays, open_peer(path)(*arrays)))
        except Exception:  # each runtime has errors of its own
            continue
        if len(found) == CALLS:
            break
    return found


@dataclass
class Outcome:
    """`times` are for all six calls: at new sizes, at sizes seen before, and in the format's runtime."""

    status: str
    detail: str = ""
    times: Sequence[float] = ()


class Compilations(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def judge(path: Path, rounds: int = 0) -> Outcome:
    if path.with_suffix(".failed").exists():
        return Outcome("not exported")
    if len(calls := accepted(path)) < CALLS:
        return Outcome("not exported", f"its own runtime takes {len(calls)} of the sizes")
    logger, log = logging.getLogger("strop"), Compilations()
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    try:
        model = strop.load(path, threads=1)
        for i, (arrays, wanted) in enumerate(calls):
            log.messages.clear()
            for spec, ours, theirs in zip(model.outputs, model.run(*arrays), wanted, strict=True):
                if not (found := difference(spec.name, ours, theirs)).passed:
                    return Outcome("failed", f"call {i + 1}: {found}")
            if i >= 2 and log.messages:
                return Outcome("failed", f"call {i + 1}: {log.messages[0]}")
    except strop.StropError as error:
        return Outcome("failed", str(error))
    finally:
        logger.removeHandler(log)
    return Outcome(
        "passed", times=race(model, open_peer(path), [arrays for arrays, _ in calls], rounds) if rounds else ()
    )


def race(model: strop.Model, peer: Run, calls: list[list[np.ndarray]], rounds: int) -> list[float]:
    """A copy of a model has seen no size."""
    times = []
    for _ in range(rounds):
        runs = (fresh := model.copy()).run, fresh.run, peer
        times.append([[stopwatch(run, *arrays) for arrays in calls] for run in runs])
    return np.min(times, 0).sum(1).tolist()


def main() -> None:
    args = arguments(__doc__)
    paths = selected(args, files())
    export(list(paths.values()))
    outcomes = {}
    print(markdown(["Export", "Result", "New sizes (ms)", "Seen sizes", "Its own runtime"], []))
    with tempfile.TemporaryDirectory() as os.environ["STROP_CACHE_DIR"]:  # or an earlier run hides the compiling
        for name, path in paths.items():
            outcomes[name] = outcome = judge(path, 1 if args.quick else ROUNDS)
            cells = [f"{seconds * 1e3:.2f}" for seconds in outcome.times] or [""] * 3
            result = ": ".join(filter(None, [outcome.status, outcome.detail]))
            print(markdown_row([name, result, *cells]), flush=True)
    counts = Counter(outcome.status for outcome in outcomes.values())
    ran = {name.split(".")[0] for name, outcome in outcomes.items() if outcome.status != "not exported"}
    print(f"\n{len(ran)} architectures ran. Exports: {', '.join(f'{n} {status}' for status, n in counts.items())}.")
    if times := [outcome.times for outcome in outcomes.values() if outcome.times]:
        own, theirs = (geometric_mean(each[0] / each[i] for each in times) for i in (1, 2))
        slower = sum(new > peer for new, _, peer in times)
        print(f"A new size takes {own:.2f} times as long as a seen one, and {theirs:.2f} times the format's runtime.")
        print(f"At new sizes, {slower} exports are slower than in that runtime.")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
