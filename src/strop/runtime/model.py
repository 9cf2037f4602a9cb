"""`Model`: a loaded network, compiled for each set of facts that its inputs call for."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strop import formats
from strop.devices.protocol import State
from strop.errors import InputError, ModelError
from strop.ir import Graph
from strop.operators.primitives.effects import input_fact
from strop.passes.decompose import shape_fact
from strop.runtime.binding import Spec, arrange, measure
from strop.runtime.options import Options
from strop.runtime.plan import Plan, fact_key
from strop.runtime.planner import make_plan


class Model:
    def __init__(self, graph: Graph, options: Options, shapes: Mapping[str, Sequence[int]]) -> None:
        self.graph, self.options, self.metadata = graph, options, graph.metadata
        self.state = State()
        self._plans: dict[Any, Plan] = {}
        self._pinned = {shape_fact(i): tuple(shapes[v.name]) for i, v in enumerate(graph.inputs) if v.name in shapes}
        self.inputs = [
            Spec(v.name, tuple(shapes.get(v.name, v.shape)), v.dtype, v.quantization, v.type.ranked or v.name in shapes)
            for v in graph.inputs
        ]
        plan = self.plan({**self._pinned, **graph.usual})
        types = plan.types or [value.type for value in graph.outputs]
        self.outputs = [Spec(v.name, t.shape, t.dtype, v.quantization, t.ranked) for v, t in zip(graph.outputs, types)]

    def plan(self, facts: Mapping[str, Any]) -> Plan:
        key = fact_key(facts)
        if key not in self._plans:
            self._plans[key] = make_plan(self.graph, self.options, facts)
        return self._plans[key]

    def run(self, *inputs: Any) -> list[np.ndarray]:
        arrays = arrange(self.inputs, inputs)
        sizes = measure(self.inputs, arrays)
        found: dict[str, Any] = {shape_fact(i): array.shape for i, array in enumerate(arrays)}
        facts = dict(found) if sizes is None or 0 in sizes.values() else dict(self._pinned)
        found |= {input_fact(i): array for i, array in enumerate(arrays)} | (sizes or {})
        if all(found.get(name, size) == size for name, size in self.graph.usual.items()):
            facts |= self.graph.usual
        while True:
            saved = self.state.snapshot()
            try:
                result = self.plan(facts).run(arrays, found, self.state)
            except ModelError as error:
                raise InputError(str(error)) from error
            if isinstance(result, list):
                return result
            self.state.restore(saved)
            facts |= {name: found[name] for name in result}

    def reset(self) -> None:
        self.state.restore({})


def load(model: Any, *, shapes: Any = None, threads: int | None = None, **options: Any) -> Model:
    if isinstance(model, str | os.PathLike):
        model = formats.read(Path(model).read_bytes(), Path(model).parent)
    elif not isinstance(model, Graph):
        model = formats.read(bytes(model))
    return Model(model, Options(threads or 1, **options), shapes or {})
