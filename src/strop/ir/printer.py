"""A graph as text for people to read."""

from __future__ import annotations

import json
import textwrap
from typing import Any

import numpy as np

from strop.ir.graph import Graph, Value


def print_graph(graph: Graph) -> str:
    numbers: dict[Value, int] = {}

    def use(value: Value | None) -> str:
        if value is None:
            return "none"
        if value.data is not None:
            return _array(value.data)
        return f"%{numbers.setdefault(value, len(numbers))}"

    def define(value: Value) -> str:
        name = f" {json.dumps(value.name)}" if value.name else ""
        quantization = f" {value.quantization}" if value.quantization else ""
        return f"{use(value)}{name}: {value.type}{quantization}"

    lines = [f"graph({', '.join(map(define, graph.inputs))}) {{"]
    for node in graph.nodes:
        arguments = [use(value) for value in node.inputs]
        arguments += [f"{name}={_attribute(attr)}" for name, attr in node.attrs.items()]
        results = f"{', '.join(map(define, node.outputs))} = " if node.outputs else ""
        lines.append(textwrap.indent(f"{results}{node.op}({', '.join(arguments)})", "  "))
    return "\n".join([*lines, f"  return {', '.join(map(use, graph.outputs))}", "}"])


def _array(data: np.ndarray) -> str:
    return f"{data.dtype.name}({data.tolist()})" if data.size <= 8 else f"{data.dtype.name}{list(data.shape)}"


def _attribute(attr: Any) -> str:
    if isinstance(attr, np.ndarray):
        return _array(attr)
    return str(attr) if isinstance(attr, Graph | np.dtype) else repr(attr)
