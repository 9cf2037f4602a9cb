"""What the outputs lose when one tensor is rounded, measured by running the float model.

The model is compiled once, with each tensor's rounding as an input of its own, which can also turn it off.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.ir import Node, Quantization, TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import decomposition
from strop.quantizer.network import Network
from strop.runtime.model import load

ROUND = "quantizer.round"


@decomposition(ROUND)
def _round(node: Node, x: Value, grid: Value) -> Value:
    step, inverse, low, high = (grid[i] for i in range(4))
    return p.where(step > 0, p.round_even(p.clamp(x, low, high) * inverse) * step, x)


class Simulation:
    def __init__(self, network: Network, tensors: Sequence[Value], samples: Sequence[list[Any]], **options: Any):
        self.network, self.samples = network, samples
        self.off = {x: np.zeros((4, *self._along(x, np.ones(1)).shape), np.float32) for x in tensors}
        self.model = load(self._graph(), **options)
        self.wanted = [self._run(sample, self.off) for sample in samples]
        self.power = np.sum([[np.square(y, dtype=float).sum() for y in each] for each in self.wanted], 0)

    def loss(self, x: Value, grid: Quantization, factors: np.ndarray) -> np.ndarray:
        """For each output, its squared error over its power, if `x * factors` lies on the grid."""
        step = self._along(x, grid.scale / factors)
        low, high = (np.array([-128, 127]) - grid.zero_point).tolist()
        grids = self.off | {x: np.stack([step, 1 / step, low * step, high * step])}
        errors = [
            list(map(_squared_error, self._run(each, grids), wanted)) for each, wanted in zip(self.samples, self.wanted)
        ]
        return np.sum(errors, 0) / np.maximum(self.power, 1e-30)

    def _along(self, x: Value, numbers: np.ndarray) -> np.ndarray:
        return self.network.along_channels(x, np.broadcast_to(numbers, self.network.channels(x)))

    def _run(self, sample: list[Any], grids: dict[Value, np.ndarray]) -> list[np.ndarray]:
        self.model.reset()
        return [_finite(y) for y in self.model.run(*sample, *grids.values())]

    def _graph(self) -> Any:
        graph = self.network.graph
        grids = {
            x: Value(TensorType(np.float32, off.shape), f"grid {i}") for i, (x, off) in enumerate(self.off.items())
        }
        values: dict[Any, Value] = {}
        nodes = []

        def round_each(tensors: list[Value], copies: list[Value]) -> None:
            values.update(zip(tensors, copies))
            for x in filter(grids.__contains__, tensors):
                nodes.append(Node(ROUND, [values[x], grids[x]], [Value(x.type)]))
                values[x] = nodes[-1].output

        round_each(graph.inputs, graph.inputs)
        for node in graph.nodes:
            outputs = [Value(x.type, x.name) for x in node.outputs]
            nodes.append(replace(node, inputs=[values.get(x, x) for x in node.inputs], outputs=outputs))
            round_each(node.outputs, outputs)
        outputs = [values.get(x, x) for x in graph.outputs]
        return replace(graph, inputs=[*graph.inputs, *grids.values()], outputs=outputs, nodes=nodes, metadata={})


def _finite(y: np.ndarray) -> np.ndarray:
    """Outputs that are not numbers cannot be compared, and count as nothing."""
    if y.dtype.kind not in "fiub":
        return np.zeros(0, np.float32)
    return np.nan_to_num(y.astype(np.float32, copy=False), copy=False, posinf=0, neginf=0)


def _squared_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """An output whose shape depends on the data is all lost if that shape changes."""
    error = (found - wanted if found.shape == wanted.shape else wanted).ravel()
    return float(error @ error)
