"""`strop.quantize`: a float model and samples to a quantised file, and a report of what was lost."""

from __future__ import annotations

import math
import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from strop import formats
from strop.errors import InputError, StropError
from strop.files import check_destination
from strop.ir import Graph
from strop.ir.dims import is_static
from strop.operators.replay import substitute
from strop.quantizer.assembly import Mode
from strop.quantizer.calibration import Calibration
from strop.quantizer.dialect import Dialect
from strop.quantizer.network import private_copy
from strop.quantizer.onnx import Onnx
from strop.quantizer.plan import Plan
from strop.quantizer.tflite import Tflite
from strop.quantizer.weights import quantize_weights
from strop.runtime.binding import Spec
from strop.runtime.model import Model, load
from strop.runtime.source import Source
from strop.terminal import working
from strop.tools.inputs import InputReader
from strop.tools.quantize.compare import LayerLoss, Report, Runner, check_scales, compare_outputs, compare_speed
from strop.tools.quantize.layers import compare_layers
from strop.tools.quantize.samples import Counted, Sample, Split, read_samples

SUFFIXES = (*formats.SUFFIXES, ".onnx")


class AccuracyError(StropError):
    """No quantised model meets `max_error`. `report` is that of the best one."""

    def __init__(self, max_error: float, report: Report) -> None:
        super().__init__(f"the least error that was reached is {report.error:.3g}, which is over {max_error:g}")
        self.report = report


def quantize(
    model: Any,
    output: str | os.PathLike[str],
    data: Any = None,
    *,
    io: str = "float",
    full_integer: bool = False,
    max_error: float | None = None,
    weights: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    reader: InputReader | None = None,
) -> Report:
    """Quantise a float model, given as `load` takes it, to `output`: .tflite, .circle, .tosa, .mlir or .onnx.

    data: a folder of inputs, a .npy, .npz or text file, arrays with a sample in each row, or an iterable of samples.
    io: "int8" gives the model integer inputs and outputs.
    full_integer: keep no layer in float.
    max_error: the relative error that each output may have. The fastest mix that meets it is written; if none does,
        nothing is, and `AccuracyError` is raised.
    weights: 8 or 4, to quantise only the weights of matrix products. `data` is then optional.
    shapes: by input name, shapes to fix. Other open sizes stay open.
    """
    mode, path = Mode(full_integer, io == "int8"), Path(output)
    _check_request(path, data, io, mode, max_error, weights)
    source = Source.open(model.graph if isinstance(model, Model) else model)
    job = _Job(source, path, shapes or {}, {"threads": threads})
    with ExitStack() as stack:  # an error must end the progress bar
        samples = None
        if data is not None:
            given = read_samples(job.reading, data, reader or InputReader(), _folder_of(source))
            samples = Split(stack.enter_context(closing(given)))
        if samples and not weights:
            graph, report = source.named(lambda: job.static(samples, mode, max_error))
        else:
            graph, report = source.named(lambda: job.weights_only(weights or 8, samples))
    if max_error is not None and not report.error <= max_error:
        raise AccuracyError(max_error, report)
    size = source.named(lambda: job.dialect.save(graph, job.original, path))
    return replace(report, sizes=(_size_of(source, job.original), size))


def compare(quantized: Any, original: Any, data: Any, reader: InputReader, **options: Any) -> Report:
    """What any quantised model has lost, on samples that its float original takes. `options` are for `load`."""
    sources = Source.open(quantized), Source.open(original)
    theirs = Runner(load(sources[1], **{key: options[key] for key in options.keys() & {"threads", "shapes"}}))
    ours = Runner(load(sources[0], **options), theirs.model)
    check_scales(ours, theirs)
    samples = Counted(read_samples(theirs.model, data, reader, _folder_of(sources[1])))
    outputs = compare_outputs(ours, theirs, samples)
    layers, seconds = compare_layers(ours, theirs, samples.first), compare_speed(ours, theirs, samples.first[0])
    sizes = _size_of(sources[1], theirs.model.graph), _size_of(sources[0], ours.model.graph)
    return Report(samples.count, False, outputs, layers, sizes, seconds, ours.scales())


def _folder_of(source: Source) -> Path | None:
    return Path(source.path).parent if source.path else None


def _check_request(path: Path, data: Any, io: str, mode: Mode, max_error: float | None, weights: int | None) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot tell a format from {str(path)!r}: end it in one of {', '.join(SUFFIXES)}")
    check_destination(path)
    if io not in ("float", "int8") or weights not in (None, 8, 4):
        raise InputError(f"io is float or int8, and weights is 8 or 4; got {io!r} and {weights!r}")
    if weights and (mode.full_integer or mode.integer_ends):
        raise InputError("--weights leaves activations in float, so it excludes --full-integer and --io int8")
    if weights and path.suffix.lower() in formats.TOSA_SUFFIXES:
        raise InputError("TOSA has no product of floats with quantised weights; leave out --weights")
    if max_error is not None and not max_error > 0:
        raise InputError(f"--max-error is a share of each output's size, such as 0.05, not {max_error}")
    if data is None and (not weights or max_error is not None):
        raise InputError("give samples of the model's inputs with --data; only --weights needs none")


def _size_of(source: Source, graph: Graph) -> int:
    """Of the model's files, or of its constants if it has no file."""
    if isinstance(source.content, Graph):
        return sum(x.data.nbytes for x in graph.values() if x.data is not None)
    return sum(blob.data.size for blob in source.blobs())


class _Job:
    def __init__(self, source: Source, output: Path, shapes: Mapping[str, Sequence[int]], options: dict[str, Any]):
        if source.path and output.exists() and output.samefile(source.path):
            raise InputError(f"{output} is the float model itself; write the quantised one to another file")
        self.source, self.options, self.shapes = source, options, shapes
        self.original = source.named(source.read)
        self.graph = self.original
        if shapes:
            self.graph = _with_shapes(self.original, load(source, shapes=shapes, device="reference"))
        if output.suffix.lower() in formats.TOSA_SUFFIXES:
            _check_fixed(self.graph)
        self.dialect: Dialect = Onnx() if output.suffix.lower() == ".onnx" else Tflite()

    @cached_property
    def reading(self) -> Model:
        """The float model, which samples must suit and results are compared with."""
        with working("Compiling the float model"):
            return load(self.source, shapes=self.shapes, **self.options)

    def static(self, samples: Split, mode: Mode, max_error: float | None) -> tuple[Graph, Report]:
        calibration = Calibration(self.graph, self.dialect, samples, mode, **self.options)
        samples.warn_if_few()

        @cache
        def attempt(plan: Plan) -> tuple[Graph, Report]:
            graph = calibration.build(plan)
            layers = [
                LayerLoss(step.name, step.op, "int8" if step in plan.integer else "float32", math.sqrt(loss))
                for step, loss in calibration.step_losses(plan).items()
                if step.inputs and step.output in calibration.network.shapes
            ]
            return graph, replace(self.judge(graph, samples), layers=layers)

        if max_error is None:
            return attempt(calibration.default_plan())
        plans = calibration.plans()
        return attempt(
            plans[bisect_left(plans, True, hi=len(plans) - 1, key=lambda plan: attempt(plan)[1].error <= max_error)]
        )

    def weights_only(self, bits: int, samples: Split | None) -> tuple[Graph, Report]:
        graph = quantize_weights(self.dialect.prepare(self.graph), bits, samples, **self.options)
        return graph, Report() if samples is None else self.judge(graph, samples)

    def judge(self, graph: Graph, samples: Split) -> Report:
        judged: list[Sample] = samples.held or samples.used.first
        with working("Comparing with the float model"):
            pair = Runner(load(graph, **self.options)), Runner(self.reading)
            outputs, seconds = compare_outputs(*pair, judged), compare_speed(*pair, judged[0])
        return Report(len(judged), bool(samples.held), outputs, seconds=seconds, scales=pair[0].scales())


def _with_shapes(graph: Graph, model: Model) -> Graph:
    """The graph with the shapes that the model's inputs and outputs have."""
    graph = private_copy(graph)
    for side, values, specs in (("inputs", graph.inputs, model.inputs), ("outputs", graph.outputs, model.outputs)):
        for x, spec in zip(values, specs):
            x.type = spec.type
        if graph.metadata.get("format") == "onnx":
            graph.metadata[side] = list(map(_declared_as, graph.metadata[side], specs))
    return graph


def _declared_as(declared: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """ONNX's description of an input or an output, with the shape of `spec`."""
    shape = [dim if isinstance(dim, int) else str(dim) for dim in spec.shape]
    return declared | {"shape": shape} if spec.ranked else declared


def _check_fixed(graph: Graph) -> None:
    """The writer would refuse an open size too, but only after the calibration."""
    for x in graph.inputs:
        if not (x.type.ranked and is_static(substitute(x.type, graph.usual).shape)):
            raise InputError(f"input {x.name!r} is {x.type}, but TOSA needs fixed sizes; give them with --shape")
