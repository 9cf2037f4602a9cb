"""A model's outputs, summarised for people or saved for programs."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strop.cli.labels import class_names, without_background
from strop.errors import InputError
from strop.files import whole_file
from strop.ir import Expr
from strop.runtime.binding import Spec
from strop.runtime.model import Model
from strop.tools.inputs import holds_arrays, without_objects
from strop.tools.outputs import real_values
from strop.tools.text import table

MOST_VALUES = 16  # an output this small is listed in full
DETECTOR = "tflite.custom.TFLite_Detection_PostProcess"

Summary = dict[str, Any]


class Detector(NamedTuple):
    """The layout of a detection model's outputs.

    `places` says which outputs hold the boxes, classes, scores and count: converters order them as they please.
    """

    places: list[int]
    classes: int


def check_labels(model: Model, labels: Sequence[str]) -> None:
    detector = _detector(model)
    counts = [detector.classes] if detector else [spec.shape[-1] for spec in model.outputs if spec.shape]
    if not any(isinstance(count, Expr) or class_names(labels, count) for count in counts):
        raise InputError(
            f"there are {sum(map(bool, labels))} labels, but the model's outputs have {counts} classes: "
            "give a line for each, with ??? for one that is unused, or number the lines as in '16 cat'"
        )


def summarize(model: Model, outputs: Sequence[np.ndarray], labels: Sequence[str] = (), top: int = 5) -> list[Summary]:
    """Plain data about each output: its type and its values or range, with a classifier's or detector's `top` finds."""
    labels = labels or model.metadata.get("labels", ())
    reals = [_real_numbers(array, spec) for spec, array in zip(model.outputs, outputs)]
    summaries = [
        {"name": spec.name, "dtype": array.dtype.name, "shape": list(array.shape)} | _contents(real.ravel())
        for spec, array, real in zip(model.outputs, outputs, reals)
    ]
    if detector := _detector(model):
        names = class_names(labels, detector.classes) or without_background(labels)  # a model's own may stop short
        summaries[detector.places[0]]["top"] = _objects([reals[place] for place in detector.places], names)[:top]
        return summaries
    for summary, real in zip(summaries, reals):
        names = class_names(labels, real.size)
        if (
            not real.dtype.hasobject
            and real.size > 1
            and real.size in real.shape
            and (names or _could_be_scores(real, alone=len(reals) == 1))
        ):
            order = np.argsort(-real.ravel().astype(float), kind="stable")[:top]
            summary["top"] = [_found(i, real.flat[i].item(), names) for i in order.tolist()]
    return summaries


def summary_lines(summaries: Sequence[Summary]) -> list[str]:
    """A heading for each output, and under it what it holds."""
    lines = []
    for summary in summaries:
        rows = [[f"{found['score']:.4g}", _name(found), _place(found)] for found in summary.get("top", [])]
        lines.append(f"{summary['name']}: {summary['dtype']}{summary['shape']}")
        lines += [f"  {line}" for line in table(rows) or [_gist(summary)]]
    return lines


def gist(summaries: Sequence[Summary]) -> str:
    """One line about the outputs: the classes or objects found, or else each output's numbers."""
    return "; ".join(map(_gist, [summary for summary in summaries if "top" in summary] or summaries))


def save_outputs(path: Path, model: Model, outputs: Sequence[np.ndarray]) -> None:
    """Write a `.npz` file under the outputs' names, or as `out0` onwards if those do not tell them apart."""
    names = [spec.name for spec in model.outputs]
    if len({name for name in names if name and name.isprintable()}) < len(names):
        names = [f"out{i}" for i in range(len(names))]
    with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in zip(names, outputs):  # np.savez would take an output called "file" for its argument
            parts = {f"{name}[{i}]": x for i, x in enumerate(array.flat)} if holds_arrays(array) else {name: array}
            for key, part in parts.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, without_objects(part))


def _real_numbers(array: np.ndarray, spec: Spec) -> np.ndarray:
    real = real_values(abs(array) if array.dtype.kind == "c" else array, spec.quantization)
    return real.astype(np.float32) if real.dtype.kind == "V" else real  # the kind of ml_dtypes' narrow types


def _contents(real: np.ndarray) -> Summary:
    if holds_arrays(real):
        return {"values": [item.tolist() for item in real]}
    if real.size <= MOST_VALUES or real.dtype.hasobject:
        return {"values": real.tolist()}
    with np.errstate(all="ignore"):
        return {"min": real.min().item(), "max": real.max().item(), "mean": real.mean(dtype=float).item()}


def _could_be_scores(row: np.ndarray, alone: bool) -> bool:
    """Whether a row may hold a classifier's scores.

    Beside other outputs, a row is more often landmarks or state, so it must look like probabilities.
    """
    return row.ndim <= 2 and (alone or bool((row >= 0).all() and abs(row.sum(dtype=float) - 1) < 0.1))


def _detector(model: Model) -> Detector | None:
    if len(model.outputs) != 4:  # spares other models the parsing of their graph
        return None
    from strop.formats.tflite.operators.user_defined import flex_options

    outputs = model.graph.outputs
    for node in model.graph.nodes:
        if node.op == DETECTOR and set(node.outputs) == set(outputs):
            return Detector([outputs.index(value) for value in node.outputs], flex_options(node)["num_classes"])
    return None


def _objects(outputs: Sequence[np.ndarray], names: Sequence[str]) -> list[Summary]:
    boxes, classes, scores, count = map(np.ravel, outputs)
    rows = zip(boxes.reshape(-1, 4).tolist(), classes, scores[: int(count[0])].tolist())
    return [_found(int(index), score, names) | {"box": box} for box, index, score in rows]


def _found(index: int, score: float, names: Sequence[str]) -> Summary:
    return {"index": index, "label": (names[index] or None) if index < len(names) else None, "score": score}


def _name(found: Summary) -> str:
    return found["label"] or f"class {found['index']}"


def _place(found: Summary) -> str:
    return "x {1:z.2f} to {3:z.2f}, y {0:z.2f} to {2:z.2f}".format(*found["box"]) if "box" in found else ""


def _gist(summary: Summary) -> str:
    if "top" in summary:
        shown = [found for i, found in enumerate(summary["top"]) if i == 0 or "box" in found]
        return ", ".join(f"{_name(found)} ({found['score']:.4g})" for found in shown) or "nothing found"
    if "values" in summary:
        text = " ".join(map(_shown, summary["values"][:MOST_VALUES]))
        return f"{text} ..." if len(summary["values"]) > MOST_VALUES else text
    return ", ".join(f"{key} {summary[key]:.6g}" for key in ("min", "mean", "max"))


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_shown(item)}" for key, item in value.items()) + "}"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
