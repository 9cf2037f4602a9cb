"""A network and a plan as a graph: float operators between the format's conversions to bytes and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from strop.ir import Graph, Node, Quantization, TensorType, Value
from strop.operators.registry import constant
from strop.quantizer.blocks import quantize_blocks
from strop.quantizer.dialect import Dialect
from strop.quantizer.layers import round_layer
from strop.quantizer.network import ONE, Network, Role, Step, is_look_up
from strop.quantizer.plan import Plan
from strop.quantizer.ranges import grid_for
from strop.quantizer.statistics import Moments
from strop.terminal import track

BALANCED = ".balanced"  # ends the name of a tensor whose channels have factors


class Mode(NamedTuple):
    """`full_integer` forbids float steps, and `integer_ends` float inputs and outputs."""

    full_integer: bool = False
    integer_ends: bool = False


@dataclass
class Assembly:
    """`grids` has each quantised tensor."""

    network: Network
    dialect: Dialect
    plan: Plan
    grids: Mapping[Value, Quantization]
    moments: Mapping[Step, Moments]
    mode: Mode
    nodes: list[Node] = field(default_factory=list)
    exact: dict[Value, Value] = field(default_factory=dict)  # for float readers, with any factors on the channels
    rounded: dict[Value, Value] = field(default_factory=dict)  # the same, from its bytes

    def __post_init__(self) -> None:
        self.factors = self.plan.factors
        self.crossings = {crossing for family in self.plan.balanced for crossing in family.crossings}
        self.float_layers = self._float_layers()

    def build(self) -> Graph:
        graph = self.network.graph
        inputs = list(map(self._input, graph.inputs))
        for step in track("Rounding weights", self.network.steps, len(self.network.steps)):
            first = len(self.nodes)
            self._step(step)
            for node in self.nodes[first:]:
                node.name = node.name or step.name
        outputs = list(map(self._output, graph.outputs))
        return self.dialect.finish(replace(graph, inputs=inputs, outputs=outputs, nodes=self.nodes))

    def _float_layers(self) -> set[Step]:
        layers = {step: step.layer.weights.size for step in self.network.steps if step.layer}
        chosen = sorted((step for step in layers if step not in self.plan.integer), key=layers.__getitem__)
        totals = np.cumsum([layers[step] for step in chosen])
        return {step for step, total in zip(chosen, totals) if total <= self.plan.float_weights * sum(layers.values())}

    def _input(self, x: Value) -> Value:
        if self.mode.integer_ends and x in self.grids:
            stored = Value(TensorType(np.int8, x.shape, self.grids[x], x.type.ranked), x.name)
            real = self.dialect.dequantize(self.nodes, stored)
            self.exact[x] = self.rounded[x] = self._round(real, self.grids[x])
            return stored
        self._define(x, given := Value(x.type, x.name), None)
        return given

    def _output(self, x: Value) -> Value:
        result = self._read(x, None)
        if self.mode.integer_ends and x in self.grids:
            result = self.dialect.quantize(self.nodes, result, self.grids[x], is_end=True)
        if result.producer:
            result.name = x.name
            result.type = TensorType(
                result.dtype if result.quantization else x.dtype, x.shape, result.quantization, x.type.ranked
            )
        return result

    def _step(self, step: Step) -> None:
        if is_look_up(step.nodes[0]):
            self._define(step.output, self._look_up(step.nodes[0]), step)
            return
        values = {x: self._read(x, step) for x in step.nodes[0].inputs if x in self.exact}
        if step.layer:
            values[step.nodes[0].output] = self._layer(step, values[step.inputs[0]])
            # TRANSPOSE_CONV also reads its result's shape, which is computed if a size is open.
            self.nodes[-1].inputs = [values.get(x, x) for x in self.nodes[-1].inputs]
        elif step in self.plan.integer and step.role in (Role.SUM, Role.PRODUCT, Role.CURVE):
            values |= {x: self._constant(x) for x in step.nodes[0].inputs if _is_float_constant(x)}
        for node in step.nodes[1:] if step.layer else step.nodes:
            outputs = [Value(x.type) for x in node.outputs]
            self.nodes.append(replace(node, inputs=[values.get(x, x) for x in node.inputs], outputs=outputs))
            values.update(zip(node.outputs, outputs))
        for x in step.outputs:
            self._define(x, values[x], step)

    def _layer(self, step: Step, x: Value) -> Value:
        assert step.layer
        before, after = (
            ONE if (step, end) in self.crossings else self.factors.get(end, ONE)
            for end in (step.inputs[0], step.output)
        )
        layer = step.layer.scaled(before, after)
        if step in self.float_layers:
            return self.dialect.layer(self.nodes, step, x, layer, 0)
        step_size = self.grids[step.inputs[0]].scale.item() if step in self.plan.integer else 0
        in_pairs = step in self.plan.integer and self.dialect.adds_in_pairs(step)
        rounded = round_layer(layer, self.moments.get(step), before, step_size or np.inf, in_pairs)
        return self.dialect.layer(self.nodes, step, x, rounded, step_size)

    def _look_up(self, node: Node) -> Value:
        """Rows of an int8 table. Each has a scale of its own, unless that float step is forbidden."""
        table, indices = node.inputs[0], self.exact.get(node.inputs[1], node.inputs[1])

        def rows(source: Value, type: TensorType) -> Value:
            self.nodes.append(replace(node, inputs=[source, indices], outputs=[Value(type)]))
            return self.nodes[-1].output

        if self.mode.full_integer:
            return rows(self._constant(table), node.output.type)
        blocks, shape, whole = quantize_blocks(table.data, 8, table.shape[1]), node.output.shape, Quantization(1)
        codes = rows(constant(blocks.codes, quantization=whole), TensorType(np.int8, shape, whole))
        scales = rows(constant(blocks.scales, np.float32), TensorType(np.float32, (*shape[:-1], 1)))
        return self.dialect.multiply(self.nodes, self.dialect.dequantize(self.nodes, codes), scales)

    def _constant(self, x: Value) -> Value:
        assert x.data is not None
        grid = grid_for(np.array([-x.data.min(initial=0), x.data.max(initial=0)]))
        codes = (np.rint(x.data / grid.scale.item()) + grid.zero_point.item()).clip(-128, 127)
        return self.dialect.dequantize(self.nodes, constant(codes, np.int8, grid))

    def _define(self, x: Value, result: Value, producer: Step | None) -> None:
        if (producer, x) in self.crossings and (producer or x in self.network.graph.inputs):
            result = self.dialect.multiply(self.nodes, result, self.network.along_channels(x, self.factors[x]))
        if x in self.grids:
            self.rounded[x] = self._round(result, self.grids[x])
            result = self.rounded[x] if producer in self.plan.integer else result
        self.exact[x] = result
        if result.producer and x not in self.network.graph.inputs:
            result.name = x.name + BALANCED if x in self.factors and x.name else x.name

    def _round(self, x: Value, grid: Quantization) -> Value:
        return self.dialect.dequantize(self.nodes, self.dialect.quantize(self.nodes, x, grid))

    def _read(self, x: Value, reader: Step | None) -> Value:
        result = self.rounded[x] if reader in self.plan.integer and x in self.rounded else self.exact.get(x, x)
        if (reader, x) in self.crossings:
            return self.dialect.multiply(self.nodes, result, self.network.along_channels(x, 1 / self.factors[x]))
        return result


def _is_float_constant(x: Value | None) -> bool:
    return x is not None and x.data is not None and x.dtype == np.float32
