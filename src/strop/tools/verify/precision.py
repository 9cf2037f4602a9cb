"""What `precision=16` or `precision=8` costs a model, against strop's own float32."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.ir import Graph
from strop.runtime.model import load
from strop.tools.peers import Arrays
from strop.tools.verify.compare import Difference, Tensors, worst_differences
from strop.tools.verify.layers import Apart, activations
from strop.tools.verify.oracles import DeviceOracle

PRODUCT = re.compile(r"conv(?!ert)|matmul|gemm|fully_connected|einsum|attention|lstm|gru|rnn", re.IGNORECASE)
NOISE = 2e-6  # of a range: two float32 kernels may be this far apart
NAMED = 3


@dataclass
class Loss:
    """The error of each output, and that of each product which has one when it is given exact inputs, largest first."""

    precision: int
    outputs: list[Difference]
    layers: list[Difference]

    def __str__(self) -> str:
        worst = max(self.outputs, key=lambda each: each.error)
        if not worst.error:
            return f"precision {self.precision} changes no output"
        text = f"precision {self.precision} moves output {worst.name!r} by {worst.error:.2g} {worst.unit}".strip()
        layers = ", ".join(f"{layer.name!r} ({layer.error:.2g})" for layer in self.layers[:NAMED])
        return f"{text}, and the layers that add most are {layers}" if layers else text


def precision_loss(path: Path, calls: Sequence[Arrays], options: dict[str, Any]) -> Loss:
    full: dict[str, Any] = options | {"precision": 32}
    models = load(path, **options), load(path, **full)
    graph = models[1].graph
    actual, expected = ([dict(zip(graph.outputs, model.run(*inputs))) for inputs in calls] for model in models)
    outputs = worst_differences(zip(actual, expected), 0)
    layers = [each for each in worst_differences(_products(graph, calls, options), 0).values() if each.error > NOISE]
    return Loss(options["precision"], list(outputs.values()), sorted(layers, key=lambda each: -each.error))


def _products(graph: Graph, calls: Sequence[Arrays], options: dict[str, Any]) -> Iterable[tuple[Tensors, Tensors]]:
    """Each product's results at the reduced precision, and at the full one.

    The graph is cut after each product, not before it, so that the choice of its kernel still sees what feeds it.
    """
    values = [value for value in activations(graph) if PRODUCT.search(value.op or "")]
    apart = Apart(graph, options)
    exact = DeviceOracle("strop", graph, options | {"precision": 32}).results(calls, values) if values else ()
    for inputs, expected in zip(calls, exact):
        floats = [value for value in values if expected[value].dtype.kind == "f"]
        if not floats:
            return
        fed = dict(zip(graph.inputs, inputs)) | {value: expected[value] for value in floats}
        yield apart.run(fed, floats), expected
