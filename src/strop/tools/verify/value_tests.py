"""Lists of value tests in the form that Samsung ONE uses: `addeval(Name)` lines, beside models and `.npz` files."""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from strop import formats
from strop.errors import InputError, StropError
from strop.runtime.model import load
from strop.tools.inputs import pick, read_arrays, read_lines
from strop.tools.verify import Verdict
from strop.tools.verify.compare import Difference, errors, type_mismatch

ENTRY = re.compile(r"(#*)\s*addeval\s*\(\s*([^\s()]+)\s*\)\s*(#.*)?", re.IGNORECASE)
FLOAT_TOLERANCE = 1e-5  # both relative and absolute


@dataclass
class ValueTest:
    """One model file, and what `manifest.json` says of it: its `atol`, `resize_inputs` and `oracle`."""

    path: Path
    notes: dict[str, Any]

    def run(self, **options: Any) -> Verdict:
        start = time.perf_counter()
        stored = read_arrays(self.path.with_suffix(".npz"))
        must_fail = self.notes.get("oracle") == "error"
        try:
            outputs = self._compare(stored, {"rounding": "reference"} | options, must_fail)
        except StropError as error:
            return Verdict(self.path.name, must_fail, f"refused: {error}", time.perf_counter() - start)
        problems = [f"output {output.name!r}: {output}" for output in outputs if not output.passed]
        problems += ["ran, though it should be refused"] * must_fail
        message = "; ".join(problems) or "gives the stored outputs"
        return Verdict(self.path.name, not problems, message, time.perf_counter() - start, outputs)

    def _compare(self, stored: dict[str, np.ndarray], options: dict[str, Any], must_fail: bool) -> list[Difference]:
        data, source = self.path.read_bytes(), self.path.with_suffix(".npz")
        if self.notes.get("resize_inputs"):
            names = [value.name for value in formats.read(data).inputs]
            options["shapes"] = {name: array.shape for name, array in zip(names, pick(stored, names, "in", source))}
        model = load(data, **options)
        actual = model.run(*pick(stored, [spec.name for spec in model.inputs], "in", source))
        names = [] if must_fail else [spec.name for spec in model.outputs]
        return list(map(self._difference, names, actual, pick(stored, names, "out", source)))

    def _difference(self, name: str, actual: np.ndarray, expected: np.ndarray) -> Difference:
        if mismatch := type_mismatch(name, actual, expected):
            return mismatch
        gaps = errors(actual, expected)
        if expected.dtype.kind in "iub":
            return Difference(name, float(gaps.max(initial=0)), self.notes.get("atol", 0), "steps")
        beyond = gaps - FLOAT_TOLERANCE * np.nan_to_num(abs(expected), posinf=0)
        return Difference(name, float(beyond.max(initial=0)), self.notes.get("atol", FLOAT_TOLERANCE), "beyond rtol")


def read_list(path: Path, everything: bool = False) -> list[ValueTest]:
    """A test for each name in both formats; with `everything`, for the commented-out names too."""
    names = []
    for line in filter(None, read_lines(path)):
        entry = ENTRY.fullmatch(line)
        if entry and (everything or not entry[1]):
            names.append(entry[2])
        elif not line.startswith("#"):
            raise InputError(f"{path}: expected addeval(Name), got {line[:80]!r}")
    if not names:
        raise InputError(f"{path} enables no tests; --all takes the commented-out names too")
    manifest = _read_manifest(path.with_name("manifest.json"))
    return [
        ValueTest(path.parent / f"{name}.{format}", manifest.get(name, {}))
        for name in names
        for format in ("tflite", "circle")
    ]


def _read_manifest(path: Path) -> dict[str, dict[str, Any]]:
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        return {name: notes | {k: float(notes[k]) for k in notes.keys() & {"atol"}} for name, notes in manifest.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} should map each test's name to an object: {error}") from error
