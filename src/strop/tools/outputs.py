"""A model's outputs, summarised for people or saved for programs."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.files import whole_file
from strop.ir import Expr, Quantization
from strop.runtime.binding import Spec
from strop.runtime.model import Model

MOST_VALUES = 16  # an output this small is listed in full


def real_values(array: np.ndarray, quantization: Quantization | None) -> np.ndarray:
    """The numbers that a per-tensor quantised array stands for; any other array as it is."""
    if quantization and quantization.per_tensor and array.dtype.kind in "iu":
        return (array - quantization.zero_point.flat[0]) * float(quantization.scale.flat[0])
    return array


def check_labels(model: Model, labels: Sequence[str]) -> None:
    counts = [spec.shape[-1] for spec in model.outputs if spec.shape]
    if not any(isinstance(count, Expr) or _class_names(labels, count) for count in counts):
        raise InputError(f"there are {len(labels)} labels, one a line, but the model's outputs have {counts} classes")


def summarize(
    model: Model, outputs: Sequence[np.ndarray], labels: Sequence[str] = (), top: int = 5
) -> list[dict[str, Any]]:
    """Plain data about each output: its type, its range, and its top classes if it is one row of scores."""
    labels = labels or model.metadata.get("labels", ())
    return [_summary(spec, array, labels, top) for spec, array in zip(model.outputs, outputs)]


def save_outputs(path: Path, model: Model, outputs: Sequence[np.ndarray]) -> None:
    """Write a `.npz` file under the outputs' names, or as `out0` onwards if those do not tell them apart."""
    names = [spec.name for spec in model.outputs]
    if len({name for name in names if name and name.isprintable()}) < len(names):
        names = [f"out{i}" for i in range(len(names))]
    with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in zip(names, outputs):  # np.savez would take an output called "file" for its argument
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _summary(spec: Spec, array: np.ndarray, labels: Sequence[str], top: int) -> dict[str, Any]:
    summary: dict[str, Any] = {"name": spec.name, "dtype": array.dtype.name, "shape": list(array.shape)}
    real = real_values(abs(array) if array.dtype.kind == "c" else array, spec.quantization).ravel()
    real = real.astype(np.float32) if real.dtype.kind == "V" else real
    names = _class_names(labels, real.size)
    if real.size <= MOST_VALUES:
        summary["values"] = real.tolist()
    else:
        with np.errstate(all="ignore"):
            summary |= {"min": real.min().item(), "max": real.max().item(), "mean": real.mean(dtype=float).item()}
    if real.size > 1 and real.size in array.shape and (names or array.ndim <= 2):
        summary["top"] = [
            {"index": i, "label": names[i] if names else None, "score": real[i].item()}
            for i in np.argsort(-real.astype(float), kind="stable")[:top].tolist()
        ]
    return summary


def _class_names(labels: Sequence[str], count: int) -> Sequence[str]:
    if len(labels) == count + 1 and labels[0].lower() == "background":  # a class that many models leave out
        return labels[1:]
    return labels if len(labels) == count else ()
