"""The architectures of `zoo.py`. Each exporter writes `NAME.EXPORTER.onnx` or `.tflite`, and inputs of many sizes."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

# (batch, a, b), in order of use. An export may refuse some, so there are more than the six that are tried.
SIZES = [(1, 3, 5), (2, 7, 2), (1, 1, 1), (3, 4, 9), (1, 12, 6), (2, 2, 11), (1, 8, 8), (2, 4, 4), (1, 5, 5), (3, 6, 6)]
EXAMPLE = (2, 6, 10)  # what is traced


def export_all(export: Callable[[str, str, Path], Iterable[list[np.ndarray]]]) -> None:
    """Write the files that the command line names. Where the exporter fails, its message is kept in their place."""
    for path in map(Path, sys.argv[1:]):
        name, exporter, _ = path.name.split(".")
        try:
            calls = export(name, exporter, path)
            arrays = {f"{i} {j}": array for i, inputs in enumerate(calls) for j, array in enumerate(inputs)}
            np.savez(path.with_suffix(".npz"), **arrays)
        except Exception:
            path.with_suffix(".failed").write_text(traceback.format_exc())
