"""A graph of TOSA operators as MLIR text, in the generic form, which unlike the custom forms is stable."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from strop.formats.tosa.schema import REGIONS, attributes_of, variables_of
from strop.formats.tosa.types import element_of, is_float, pack
from strop.ir import Graph, Node, TensorType, Value

ENUMERATIONS = {"nan_mode": "nan_mode", "rounding_mode": "rounding_mode", "mode": "resize_mode"}
LONGEST_LIST = 64  # longer constants are written in hexadecimal


def write_text(graph: Graph) -> str:
    lines = ["module {"]
    for variable in variables_of(graph):
        lines.append(f"  tosa.variable @{_symbol(variable.name)} = {_dense(variable.initial, variable.type)}")
    for name, function in ({"main": graph} | graph.entries).items():
        lines += _Printer().function(name, function)
    return "\n".join([*lines, "}", ""])


class _Printer:
    def __init__(self) -> None:
        self.numbers = count()

    def function(self, name: str, graph: Graph) -> Iterator[str]:
        names = {value: f"%arg{i}" for i, value in enumerate(graph.inputs)}
        arguments = ", ".join(f"{names[value]}: {_named(value)}" for value in graph.inputs)
        results = ", ".join(map(_named, graph.outputs))
        yield f"  func.func @{_symbol(name)}({arguments}) -> ({results}) {{"
        yield from self.block(graph, names, "func.return", "    ")
        yield "  }"

    def block(self, graph: Graph, names: dict[Value, str], terminator: str, margin: str) -> Iterator[str]:
        for node in [*graph.nodes, Node(terminator, list(graph.outputs), [])]:
            for value in node.inputs:
                if value not in names and value.data is not None:
                    names[value] = f"%{next(self.numbers)}"
                    op = "tosa.const_shape" if element_of(value.type) == "shape" else "tosa.const"
                    values = _dense(value.data, value.type)
                    yield f'{margin}{names[value]} = "{op}"() <{{values = {values}}}> : () -> {_type(value.type)}'
            yield from self.operation(node, names, margin)

    def operation(self, node: Node, names: dict[Value, str], margin: str) -> Iterator[str]:
        names.update({value: f"%{next(self.numbers)}" for value in node.outputs})
        results = f"{', '.join(names[value] for value in node.outputs)} = " if node.outputs else ""
        head = f'{margin}{results}"{node.op}"({", ".join(names[value] for value in node.inputs)})'
        outputs = _types(node.outputs)
        signature = f": ({_types(node.inputs)}) -> {outputs if len(node.outputs) == 1 else f'({outputs})'}"
        if node.op not in REGIONS:
            known = node.attrs.keys() & {"variable", *attributes_of(node.op)}
            attrs = ", ".join(_attribute(node, name, node.attrs[name]) for name in sorted(known))
            yield f"{head} <{{{attrs}}}> {signature}" if attrs else f"{head} {signature}"
            return
        for opening, key in zip((f"{head} ({{", f"{margin}}}, {{"), REGIONS[node.op]):
            inner = {value: f"%{next(self.numbers)}" for value in node.attrs[key].inputs}
            yield opening
            yield f"{margin}^bb0({', '.join(f'{name}: {_type(value.type)}' for value, name in inner.items())}):"
            yield from self.block(node.attrs[key], inner, "tosa.yield", margin + "  ")
        yield f"{margin}}}) {signature}"


def _type(type: TensorType, as_tensor: bool = False) -> str:
    element = element_of(type)
    if element == "shape" and not as_tensor:
        return f"!tosa.shape<{type.size}>"
    dims = [str(dim) if isinstance(dim, int) else "?" for dim in type.shape] if type.ranked else ["*"]
    return f"tensor<{'x'.join([*dims, element.replace('shape', 'index')])}>"


def _types(values: Sequence[Value]) -> str:
    return ", ".join(_type(value.type) for value in values)


def _named(value: Value) -> str:
    return f"{_type(value.type)} {{tosa.tensor_name = {_string(value.name)}}}" if value.name else _type(value.type)


def _string(text: str) -> str:
    raw = text.encode(errors="surrogateescape")
    return '"' + "".join(chr(c) if 32 <= c < 127 and chr(c) not in '"\\' else f"\\{c:02X}" for c in raw) + '"'


def _symbol(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else _string(name)


def _number(number: Any, type: TensorType) -> str:
    if type.dtype == bool or not is_float(element_of(type)):
        return str(number).lower()
    if math.isfinite(number):
        return f"{float(number):.9e}"
    return f"0x{np.array(number, type.dtype).tobytes()[::-1].hex().upper()}"


def _dense(data: np.ndarray, type: TensorType) -> str:
    def nested(item: Any) -> str:
        return f"[{', '.join(map(nested, item))}]" if isinstance(item, list) else _number(item, type)

    if data.size > LONGEST_LIST and data.dtype != bool:  # versions of MLIR disagree on how bits are packed
        body = f'"0x{pack(data, element_of(type)).hex().upper()}"'
    else:
        body = nested(data.item() if data.size == 1 else data.tolist()) if data.size else ""
    return f"dense<{body}> : {_type(type, as_tensor=True)}"


def _attribute(node: Node, name: str, attr: Any) -> str:
    if name == "variable":
        return f"name = {_string(attr.name)}"
    if name in ENUMERATIONS:
        text = f"#tosa.{ENUMERATIONS[name]}<{attr}>"
    elif name in ("min_val", "max_val"):
        text = f"{_number(attr, node.output.type)} : {element_of(node.output.type)}"
    elif isinstance(attr, list | tuple):
        element = "i32" if name == "perms" else "i64"
        text = f"array<{element}: {', '.join(map(str, attr))}>" if attr else f"array<{element}>"
    elif isinstance(attr, str):
        text = attr if name == "acc_type" else _string(attr)
    else:
        text = str(attr).lower() if isinstance(attr, bool) else f"{attr} : i32"
    return f"{name} = {text}"
