"""From a graph as read to a plan: lower it, cut it where Python must step in, and compile each region."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strop.devices.protocol import Device, Program
from strop.errors import ModelError
from strop.ir import Expr, Graph, NeedsFacts, Node, Value
from strop.ir.dims import symbols_of
from strop.ir.facts import Fact, Facts, Guard, Mode
from strop.ir.inner import LOOP_CAPACITY
from strop.ir.names import InnerName
from strop.passes.decompose import Lowered, decompose, names_bound_by, probe
from strop.passes.masked_outputs import zero_padding
from strop.runtime.cuts import origins, sizes_first
from strop.runtime.options import Options
from strop.runtime.plan import Nothing, Plan, Stage
from strop.runtime.python_stages import PythonProgram


def make_plan(graph: Graph, device: Device, options: Options, facts: Facts) -> Plan:
    def lower(measures: bool = False) -> Lowered:
        lowered = decompose(graph, options.rounding, facts, Mode.CAUTIOUS not in facts, measures, may_cut=True)
        return replace(lowered, graph=zero_padding(lowered.graph)) if options.settings.skip_padding else lowered

    lowered = lower(measures=Mode.UNROLLED not in facts)
    while True:
        if any(isinstance(name, InnerName) for name in lowered.needs):  # no fact can pin what changes within a call
            lowered = lower()
        try:
            return _Planner(lowered, device).plan(facts)
        except NeedsFacts as need:  # a kernel wants a dimension fixed
            if need.names == lowered.needs:
                raise ModelError(f"a shape {need}") from None
            lowered = probe(lowered, need)


class _Planner:
    def __init__(self, lowered: Lowered, device: Device) -> None:
        graph = Graph(lowered.graph.inputs, lowered.graph.outputs, sizes_first(lowered.graph))
        self.lowered, self.device = replace(lowered, graph=graph), device
        self.slots = {value: i for i, value in enumerate(graph.inputs)}
        self.count = len(graph.inputs)
        self.last_use = {value: i for i, node in enumerate(graph.nodes) for value in node.inputs}
        self.last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
        self.unbound = {name for node in graph.nodes for name in names_bound_by(node)}
        open_axes = [dim for value in graph.inputs for dim in value.shape if isinstance(dim, Expr)]
        self.known: set[Fact] = {*symbols_of(open_axes), *LOOP_CAPACITY.symbols}
        least: dict[Any, Guard] = {dim - int(dim.bounds[0]): Guard("") for dim in open_axes if dim.name}
        self.guards: dict[Expr, Guard] = least | lowered.guards
        self.stages: list[Stage] = []
        self.regions: list[tuple[Stage, Graph]] = []

    def plan(self, facts: Facts) -> Plan:
        graph, start = self.lowered.graph, 0
        for position, node in enumerate(graph.nodes):
            if node.op in ("bind", "host"):
                self.region(graph.nodes[start:position], position, node.inputs)
                self.cut(node)
                start = position + 1
        returned = self.finish(graph.nodes[start:], graph)
        self.compile_regions()
        native = all(node.op != "host" for node in graph.nodes)
        stateful = any(node.op in ("read_state", "write_state") for node in graph.walk())
        inputs, types = ([value.type for value in values] for values in (graph.inputs, graph.outputs))
        plan = Plan(facts, inputs, self.stages, returned, types, native, stateful, origins=origins(graph))
        if need := self.lowered.need:
            plan.needs, plan.asked, plan.node = need.names, need.sizes, need.node
        return plan

    def finish(self, nodes: list[Node], graph: Graph) -> list[int]:
        """The slots of the outputs. The last region gives afresh any that is an input, a size or another output."""
        shared = {*graph.inputs, *[node.inputs[0] for node in graph.nodes if node.op == "bind"]}
        ready = {graph.outputs.index(x): self.slots[x] for x in graph.outputs if x in self.slots and x not in shared}
        rest = [value for i, value in enumerate(graph.outputs) if i not in ready]
        made = iter(self.add_region(nodes, rest).outputs)
        return [ready[i] if i in ready else next(made) for i in range(len(graph.outputs))]

    def region(self, nodes: list[Node], end: int, wanted: Sequence[Value]) -> None:
        live = [value for node in nodes for value in node.outputs if self.last_use.get(value, -1) >= end]
        constants = [value for value in wanted if value.data is not None]
        if nodes or constants or not self.stages:
            self.add_region(nodes, live + constants)

    def add_region(self, nodes: list[Node], outputs: list[Value]) -> Stage:
        used = dict.fromkeys([*[value for node in nodes for value in node.inputs], *outputs])
        inputs = [value for value in used if value in self.slots and value.data is None]
        if not self.stages:
            inputs = [value for value in self.lowered.graph.inputs if not value.dtype.hasobject]
        stage = self.add(Nothing(), inputs, outputs)
        self.regions += [(stage, Graph(inputs, outputs, nodes))] if nodes or outputs else []
        return stage

    def compile_regions(self) -> None:
        """Compile the regions, smallest first: LLVM takes longer than generating, so it should start soon."""
        self.regions.sort(key=lambda region: len(region[1].nodes))
        programs = self.device.compile_all([graph for _, graph in self.regions])
        for (stage, _), program in zip(self.regions, programs):
            stage.program = program

    def cut(self, node: Node) -> None:
        if node.op == "bind":
            self.stages[-1].binds[node.attrs["name"]] = self.slots[node.inputs[0]]
        else:
            call = PythonProgram(node.name, node.attrs["function"], [value.type for value in node.outputs])
            stage = self.add(call, node.inputs, node.outputs)
            for slot, value in zip(stage.outputs, node.outputs):
                axes = [(dim.name, axis) for axis, dim in enumerate(value.shape) if isinstance(dim, Expr)]
                stage.measures.update({name: (slot, axis) for name, axis in axes if name and name in self.unbound})
        self.unbound -= names_bound_by(node)
        self.known |= names_bound_by(node)

    def add(self, program: Program, inputs: Sequence[Value], outputs: Sequence[Value]) -> Stage:
        due = {dim: self.guards.pop(dim) for dim in list(self.guards) if dim.symbols <= self.known}
        stage = Stage(program, [self.slots[v] for v in inputs], list(range(self.count, self.count + len(outputs))), due)
        self.slots.update(zip(outputs, stage.outputs))
        self.count += len(outputs)
        self.stages.append(stage)
        return stage
