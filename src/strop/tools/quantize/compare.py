"""What a quantised model has lost against its float original."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.formats.tflite.writing.from_onnx import PAIR
from strop.ir import Graph, Quantization, Value
from strop.runtime.binding import Spec
from strop.runtime.model import Model
from strop.tools.bench.timing import race
from strop.tools.outputs import real_values, stored_values
from strop.tools.quantize.samples import Sample


@dataclass
class OutputLoss:
    """`error` is the root of the squared error over the output's power. `top_class` is the share of rows whose largest
    element is the same one, if the output may hold scores."""

    name: str
    error: float
    decibels: float
    largest: float
    top_class: float | None


@dataclass
class LayerLoss:
    """`error` is what the layer adds. `accumulated` is the error of its result in a whole run, if that was measured."""

    name: str
    op: str
    type: str
    error: float
    accumulated: float | None = None


@dataclass
class Report:
    """Sizes are in bytes, and times are strop's, in seconds. Each pair has the float model's first."""

    samples: int = 0
    held_out: bool = False
    outputs: list[OutputLoss] = field(default_factory=list)
    layers: list[LayerLoss] = field(default_factory=list)
    sizes: tuple[int, int] | None = None
    seconds: tuple[float, float] | None = None
    scales: dict[str, tuple[float, int]] = field(default_factory=dict)  # and zero points, of integer inputs and outputs

    @property
    def error(self) -> float:
        """That of the worst output."""
        return max((output.error for output in self.outputs), default=0.0)

    def worst_layers(self, count: int) -> list[LayerLoss]:
        return sorted((layer for layer in self.layers if layer.error), key=lambda layer: -layer.error)[:count]

    def as_data(self) -> dict[str, Any]:
        return asdict(self) | {"error": self.error}


@dataclass
class ErrorSums:
    signal: float = 0
    noise: float = 0
    largest: float = 0
    rows: int = 0
    agreeing: int = 0

    def add(self, found: np.ndarray, wanted: np.ndarray, class_axis: int | None = None) -> None:
        """Elements that are equal have no error, even if infinite. A change of shape loses everything."""
        if wanted.dtype.kind not in "fiub":
            return
        wanted = wanted.astype(np.float64)
        found = found.astype(np.float64) if found.shape == wanted.shape else np.zeros_like(wanted)
        same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        errors = np.nan_to_num(np.abs(found[~same] - wanted[~same]), nan=np.inf, posinf=np.inf)
        self.signal += np.square(wanted[np.isfinite(wanted)]).sum()
        self.noise += np.square(errors).sum()
        self.largest = max(self.largest, errors.max(initial=0))
        if class_axis is not None and wanted.size:
            agrees = found.argmax(class_axis) == wanted.argmax(class_axis)
            self.rows, self.agreeing = self.rows + agrees.size, self.agreeing + int(agrees.sum())

    @property
    def error(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.signal else math.inf if self.noise else 0.0


class Runner:
    """A model that takes and gives real numbers, whatever it stores at its ends."""

    def __init__(self, model: Model, original: Model | None = None) -> None:
        """It takes the samples of `original`, which may have its inputs in another order."""
        self.model, graph = model, model.graph
        self.input_order = _places(model.inputs, (original or model).inputs)
        self.inputs = [_with_scale(spec, x, graph) for spec, x in zip(model.inputs, graph.inputs)]
        self.outputs = [_with_scale(spec, x, graph) for spec, x in zip(model.outputs, graph.outputs)]

    def scales(self) -> dict[str, tuple[float, int]]:
        grids = {spec.name: spec.quantization for spec in (*self.inputs, *self.outputs) if spec.quantization}
        return {name: (grid.scale.item(0), grid.zero_point.item(0)) for name, grid in grids.items()}

    def stored(self, sample: Sample) -> Sample:
        pairs = zip([sample[place] for place in self.input_order], self.inputs)
        return [stored_values(x, spec) if x.dtype.kind == "f" and x.dtype != spec.dtype else x for x, spec in pairs]

    def run(self, sample: Sample, tensors: Sequence[Value] = ()) -> list[np.ndarray]:
        self.model.reset()
        arrays = self.model.run(
            *self.stored(sample), tensors=[x.name if x.index is None else x.index for x in tensors] or ()
        )
        scales = [spec.quantization for spec in self.outputs] + [x.quantization for x in tensors]
        return list(map(real_values, arrays, scales))


def _with_scale(spec: Spec, end: Value, graph: Graph) -> Spec:
    """ONNX keeps the scale of an integer input or output in the node next to it."""
    for node in graph.nodes:
        is_next = node.op in PAIR and end is (node.output if node.op == PAIR[0] else node.inputs[0])
        if is_next and all(x.data is not None for x in node.inputs[1:]):
            return replace(spec, quantization=Quantization(*[x.data for x in node.inputs[1:]]))
    return spec


def check_scales(quantized: Runner, original: Runner) -> None:
    """Integers that stand for floats mean nothing without a scale, and a TOSA file keeps none for its ends."""
    for ours, theirs in ((quantized.inputs, original.inputs), (quantized.outputs, original.outputs)):
        for spec, place in zip(ours, _places(ours, theirs)):
            if spec.dtype.kind in "iu" and not spec.quantization and theirs[place].dtype.kind == "f":
                raise InputError(f"{spec.name!r} is {spec.dtype} with no scale, so it cannot be compared with floats")


def compare_outputs(quantized: Runner, original: Runner, samples: Iterable[Sample]) -> list[OutputLoss]:
    order = _places(original.outputs, quantized.outputs)
    sums = [ErrorSums() for _ in order]
    for sample in samples:
        found = quantized.run(sample)
        for total, place, wanted in zip(sums, order, original.run(sample)):
            total.add(found[place], wanted, _class_axis(wanted, original.model))
    return [
        OutputLoss(
            spec.name,
            total.error,
            _decibels(total.error),
            float(total.largest),
            total.agreeing / total.rows if total.rows else None,
        )
        for spec, total in zip(original.outputs, sums)
    ]


def _places(wanted: Sequence[Spec], among: Sequence[Spec]) -> list[int]:
    """Where one model has each of the other's inputs or outputs: by name if the names match, else in order."""
    names, others = [spec.name for spec in wanted], [spec.name for spec in among]
    if len(names) != len(others):
        raise InputError(f"the models do not match: one has {names} where the other has {others}")
    is_named_alike = sorted(others) == sorted(set(names))
    return list(map(others.index, names)) if is_named_alike else list(range(len(names)))


def _class_axis(scores: np.ndarray, model: Model) -> int | None:
    axis = 1 if scores.ndim == 4 and model.metadata.get("format") == "onnx" else -1
    return axis if scores.dtype.kind == "f" and scores.ndim > 1 and scores.shape[axis] > 1 else None


def _decibels(error: float) -> float:
    return -20 * math.log10(error) if error else math.inf


def compare_speed(quantized: Runner, original: Runner, sample: Sample) -> tuple[float, float]:
    calls = {
        name: partial(each.model.run, *each.stored(sample)) for name, each in (("float", original), ("ours", quantized))
    }
    times = race(calls, seconds=0.05, rounds=2)
    return times["float"], times["ours"]
