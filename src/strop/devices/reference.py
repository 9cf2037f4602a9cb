"""The reference device: each primitive by its NumPy meaning. It is the oracle for kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.devices.protocol import Device, Program, State
from strop.errors import InputError
from strop.ir import Graph, Node, Value
from strop.ir.check import check_arena, check_type
from strop.ir.dims import is_static
from strop.ir.inner import MISJUDGED
from strop.operators.registry import PRIMITIVES
from strop.operators.replay import substitute


class ReferenceDevice(Device):
    def compile(self, graph: Graph) -> ReferenceProgram:
        return ReferenceProgram(graph)


@dataclass(eq=False)
class ReferenceProgram(Program):
    graph: Graph

    @property
    def may_retry(self) -> bool:
        return any(node.op == "assume" for node in self.graph.walk())

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return [np.array(result, order="C") for result in _Run(dict(sizes), state).graph(self.graph, inputs)]


@dataclass
class _Run:
    sizes: dict[str, int]
    state: State

    def graph(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays: dict[Any, Any] = dict(zip(graph.inputs, inputs))
        last_use = {value: node for node in graph.nodes for value in node.inputs} | dict.fromkeys(graph.outputs)
        held: dict[Any, int] = {}  # the bytes of each result that is still needed
        total = 0
        for node in graph.nodes:
            for value in node.outputs:
                check_type(type := substitute(value.type, self.sizes), f"the result of {node}")
                held[value] = type.nbytes if is_static(type.shape) else 0  # a branch or a loop has yet to size it
                total += held[value]
            check_arena(total)
            operands = [arrays.get(value, value.data) for value in node.inputs]
            arrays.update(zip(node.outputs, self.node(node, operands)))
            for value in node.inputs:
                if last_use[value] is node:
                    arrays.pop(value, None)
                    total -= held.pop(value, 0)
        return [arrays[value] if value.data is None else value.data for value in graph.outputs]

    def node(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        attrs = {name: substitute(attr, self.sizes) for name, attr in node.attrs.items()}
        shapes = [substitute(value.shape, self.sizes) for value in node.outputs]
        match node.op:
            case "dims":
                return [np.array(attrs["dims"]).astype(node.output.dtype).reshape(shapes[0])]
            case "read_state":
                return [self.state.array(attrs["variable"]).copy()]
            case "write_state":
                self.state.array(attrs["variable"])[...] = operands[0]
                return []
            case "check":
                if not operands[0]:
                    raise InputError(attrs["problem"])
                return []
            case "assume":
                if attrs["margin"] < 0:
                    raise InputError(MISJUDGED)
                return []
            case "measure":
                self.sizes[attrs["name"]] = int(operands[0])
                return []
            case "spill":
                return [operands[0].ravel()]
            case "if":
                results = self.graph(attrs["if_true" if operands[0] else "if_false"], operands[1:])
                self.resize(node, node.outputs, results)
                return results
            case "loop":
                return self.loop(node, shapes, *operands)
        if 0 in shapes[0]:
            return [np.empty(shapes[0], node.output.dtype)]
        return [np.asarray(PRIMITIVES[node.op].compute(*operands, **attrs), node.output.dtype)]

    def resize(self, node: Node, values: Sequence[Value], arrays: Sequence[np.ndarray]) -> None:
        self.sizes |= {str(values[i].shape[axis]): arrays[i].shape[axis] for i, axis in node.attrs.get("varying", ())}

    def loop(self, node: Node, shapes: list[Any], count: Any, running: Any, *operands: np.ndarray) -> list[np.ndarray]:
        split = node.attrs["carried"]
        carried, captured = list(operands[:split]), operands[split:]
        stacks = [np.empty(shape, value.dtype) for shape, value in zip(shapes[split:], node.outputs[split:])]
        self.resize(node, node.attrs["body"].inputs[1:], carried)
        for i in range(count):
            if not running:
                break
            running, *results = self.graph(node.attrs["body"], [np.array(i, np.int64), *carried, *captured])
            carried = results[:split]
            self.resize(node, node.attrs["body"].inputs[1:], carried)
            for stack, result in zip(stacks, results[split:]):
                stack[i] = result
        return carried + stacks
