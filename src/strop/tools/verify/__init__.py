"""Whether strop agrees with an oracle on a model, and if not, at which layer it departs."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from strop.devices.entropy import one_seed
from strop.ir import Graph, Value
from strop.runtime.binding import arrange
from strop.runtime.model import Model, load
from strop.tools.inputs import seeded_inputs
from strop.tools.peers import Arrays, PeerError
from strop.tools.verify.compare import Difference, Tensors, difference, type_mismatch, worst_differences
from strop.tools.verify.drift import is_dynamic, nudged_results, quantized_input
from strop.tools.verify.layers import Apart, activations, arithmetic, is_feedable, taken_apart
from strop.tools.verify.noise import shared_draws
from strop.tools.verify.oracles import DeviceOracle, Oracle, RuntimeOracle, open_oracle
from strop.tools.verify.precision import Loss, precision_loss


@dataclass
class Layer:
    """A layer's error when it is fed the oracle's inputs, and its error in a whole run."""

    op: str
    alone: Difference
    accumulated: Difference


@dataclass
class Verdict:
    """The outcome of a verification.

    `unusable` marks a failure that is down to the file or the options, so that nothing was compared.
    """

    name: str
    passed: bool
    message: str
    seconds: float = 0
    outputs: list[Difference] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    unusable: bool = False
    loss: Loss | None = None

    @property
    def status(self) -> str:
        if self.passed:
            return "ok"
        return "ERROR" if self.unusable else "FAIL"


@one_seed()
def verify(
    path: str | Path,
    calls: Sequence[Arrays] | None = None,
    against: str | None = None,
    all_layers: bool = False,
    **options: Any,
) -> Verdict:
    """Compare consecutive `calls` (each a list of inputs; by default one, seeded) under these options of `load`.

    `against` is a runtime's name, `"reference"` or a `.npz` file. Layers are compared where agreement depends on
    them, after a mismatch, and always with `all_layers`. A reduced `precision` is measured, not judged: the verdict is
    that of full precision.
    """
    start, path = time.perf_counter(), Path(path)
    full: dict[str, Any] = options | {"precision": 32}
    model = load(path, **full)
    calls = [arrange(model.inputs, inputs) for inputs in calls or [seeded_inputs(model)]]
    verdict = _judge(model, path, calls, against, all_layers, full)
    if options.get("precision", 32) != 32:
        verdict.loss = precision_loss(path, calls, options)
        verdict.message = f"at full precision, {verdict.message}; {verdict.loss}"
    verdict.seconds = time.perf_counter() - start
    return verdict


def _judge(
    model: Model, path: Path, calls: Sequence[Arrays], against: str | None, all_layers: bool, options: dict[str, Any]
) -> Verdict:
    graph, kind = model.graph, arithmetic(model.graph)
    oracle = open_oracle(against, path, graph, options)
    # ONNX Runtime's plainest path computes quantised groups in float, so it may round a tie either way.
    ties = oracle.name == "onnxruntime" and any(node.op.endswith("DequantizeLinear") for node in graph.nodes)
    steps = int(model.options.rounding == "fast" or ties)
    by_layer = kind == "mixed" or (kind == "integer" and steps > 0)
    actual = [dict(zip(graph.outputs, model.run(*inputs))) for inputs in calls]
    judge = oracle
    if kind == "integer" and steps and isinstance(oracle, RuntimeOracle):
        # Correct kernels drift apart over a network, so only strop's own arithmetic can vouch for the whole run.
        judge = open_oracle("reference", path, graph, options)
    outputs = _compare_outputs(actual, judge, calls, steps, spread=kind == "mixed")
    if is_dynamic(graph) and not all(output.passed for output in outputs.values()):
        _allow_drift(outputs, graph, calls, steps, options)
    wrong = next((output for output in outputs.values() if not output.passed), None)
    layers = []
    if by_layer or wrong or all_layers:
        try:
            layers = _compare_layers(graph, oracle, calls, steps, options)
        except PeerError:  # some operators run only on a path that hides inner tensors
            if by_layer:
                raise
    problems = [f"output {wrong.name!r} differs from {judge.name}: {wrong}"] if wrong else []
    if (by_layer or wrong) and (departure := _first_departure(layers, accumulated=not by_layer)):
        problems.append(f"the first layer to depart from {oracle.name} is {departure}")
    elif wrong and layers:
        problems.append("each layer agrees on its own, so the difference builds up over the network")
    extent = _extent([*outputs.values()], layers if by_layer else [])
    message = "; ".join(problems) or f"agrees with {oracle.name}{extent}"
    return Verdict(str(path), not problems, message, outputs=[*outputs.values()], layers=layers)


def _compare_outputs(
    actual: list[Tensors], oracle: Oracle, calls: Sequence[Arrays], steps: int, spread: bool
) -> dict[Value, Difference]:
    """Each output's worst difference.

    With `spread`, an output may be twice as far from the oracle as the oracle's code paths are from each other.
    """
    expected = list(oracle.results(calls))
    found = worst_differences(zip(actual, expected), steps)
    for one, other in combinations([expected, *oracle.alternatives(calls)] if spread else [], 2):
        _allow(found, worst_differences(zip(other, one), steps))
    return found


def _allow_drift(
    found: dict[Value, Difference], graph: Graph, calls: Sequence[Arrays], steps: int, options: dict[str, Any]
) -> None:
    """Widen the allowance of each of the graph's outputs in `found` to what dynamic quantisation may drift."""
    values = list(found)
    runs = nudged_results(replace(graph, outputs=list(dict.fromkeys(graph.outputs))), calls, options)
    _allow(found, worst_differences(zip(*[[dict(zip(values, results)) for results in run] for run in runs]), steps))


def _allow(found: dict[Value, Difference], gaps: dict[Value, Difference]) -> None:
    for value, gap in gaps.items():
        if math.isfinite(gap.error):
            found[value] = replace(found[value], allowed=max(found[value].allowed, 2 * gap.error))


def _compare_layers(
    graph: Graph, oracle: Oracle, calls: Sequence[Arrays], steps: int, options: dict[str, Any]
) -> list[Layer]:
    values = activations(graph)
    whole = DeviceOracle("strop", graph, options).results(calls, values)
    apart = Apart(graph, options)
    alone: dict[Value, Difference] = {}
    accumulated: dict[Value, Difference] = {}
    feeds: list[Tensors] = []
    for inputs, expected, actual in zip(calls, oracle.results(calls, values), whole):
        known = [value for value in values if value in expected]
        sound = [v for v in known if is_feedable(expected[v]) and not type_mismatch("", actual[v], expected[v])]
        fed = dict(zip(graph.inputs, inputs)) | {value: expected[value] for value in sound}
        feeds.append(fed)
        worst_differences([(apart.run(fed, known), expected)], steps, alone)
        worst_differences([({value: actual[value] for value in known}, expected)], steps, accumulated)
    # A recurrent layer quantises its own results too, so it drifts by itself.
    drifting = {x: found for x, found in alone.items() if not found.passed and _recurs(x)}
    if drifting and len(apart.models) == 1:
        recurrent = taken_apart(graph, feeds[0], list(drifting))
        _allow_drift(drifting, recurrent, [list(fed.values()) for fed in feeds], steps, apart.options)
        alone |= drifting
    drawn = shared_draws(graph)  # the oracle was given these
    return [Layer(value.op or "", alone[value], accumulated[value]) for value in alone if value not in drawn]


def _recurs(value: Value) -> bool:
    node = value.producer
    return node is not None and node.op.endswith(("LSTM", "RNN")) and quantized_input(node) is not None


def _first_departure(layers: Sequence[Layer], accumulated: bool) -> str | None:
    for layer in layers:
        if not layer.alone.passed:
            return f"{layer.op} {layer.alone.name!r}: {layer.alone}"
    for layer in layers if accumulated else []:
        if not layer.accumulated.passed:
            return f"{layer.op} {layer.alone.name!r}, though only in a whole run: {layer.accumulated}"
    return None


def _extent(outputs: Sequence[Difference], layers: Sequence[Layer]) -> str:
    checked = [layer.alone for layer in layers] or outputs
    worst = max(checked, key=lambda each: each.error / (each.allowed or 1), default=None)
    where = f" in each of {len(layers)} layers" if layers else ""
    return f"{where}, at worst {worst}" if worst and worst.error else f" exactly{where}"
