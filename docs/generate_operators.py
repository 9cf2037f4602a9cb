"""Writes docs/operators.md from the registered operators: `python docs/generate_operators.py`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import onnx.defs

from strop.formats.onnx import refusals
from strop.formats.tflite.operators.registry import TYPES as TFLITE_TYPES
from strop.operators import primitives as p
from strop.operators.registry import DECOMPOSITIONS
from strop.ops.meaning import OPERATORS

PAGE = Path(__file__).with_name("operators.md")
KINDS = {"f": "float quantised", "i": "integer", "b": "bool"}
ONNX_KINDS = {"float": ("float", "double"), "integer": ("int",), "bool": ("bool",), "sequence": ("seq",)}
ONNX_KINDS |= {"string": ("string",)}

INTRODUCTION = """# Operators

<!-- Written by `python docs/generate_operators.py`. -->

A native operator compiles to machine code on every target. One marked "may use Python" has at least one case that runs
as a NumPy step between compiled regions, such as complex128, a loop whose tensors change shape, or decoding an image.
`Model.native` tells whether a given model has such a step.
"""
REFUSED = """### What ONNX Runtime has and strop refuses

These are in the `com.microsoft` domain, and [ONNX](onnx.md#operators) lists a few corners of standard operators.
Everything else that ONNX Runtime has for the CPU is supported, with each attribute and optional input;
`pytest suites/test_onnxruntime_registry.py` checks that. After `install()`, a model with one of these
[falls back](drop-ins.md#falling-back) to ONNX Runtime.
"""
NOTES = {
    "strop.ops": """[Building graphs](graphs.md) explains their use. "float" is float16, float32 and float64.""",
    "TFLite and Circle": "Types are those of the data; indices and sizes are int32 or int64.",
    "ONNX": "Types are the kinds that the standard allows for the data. A step on strings runs in Python.",
    "TOSA": "Types are those of TOSA 1.0's integer and floating-point profiles, with bfloat16 and float8.",
}


def page() -> str:
    for format in ("onnx", "tosa"):
        importlib.import_module(f"strop.formats.{format}.operators")
    ops = [(f"ops.{name}", library_types(name), *library_call(name)) for name in OPERATORS]
    return "\n".join(
        [
            INTRODUCTION,
            section("strop.ops", ops, "Arguments", "Meaning"),
            section("TFLite and Circle", list(TFLITE_TYPES.items())),
            section("ONNX", [(name, onnx_types(name)) for name in DECOMPOSITIONS if name.startswith("onnx.")]),
            refused(),
            section("TOSA", [(name, "as specified") for name in DECOMPOSITIONS if name.startswith("tosa.")]),
        ]
    )


def section(title: str, rows: list[tuple[str, ...]], *more: str) -> str:
    native = {name: not reaches(DECOMPOSITIONS[name], p.host) for name, *_ in rows}
    table = [["Operator", "Types", "Native", *more], ["---"] * (3 + len(more))]
    for name, types, *rest in sorted(rows):
        shown = OPERATORS[name[4:]].body.__name__ if name.startswith("ops.") else name
        table.append([f"`{shown}`", types, "yes" if native[name] else "may use Python", *rest])
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in table]
    summary = f"{len(rows)} operators, {sum(native.values())} native. {NOTES[title]}"
    return "\n".join([f"## {title}", "", summary, "", *lines, ""])


def refused() -> str:
    rows = [(f"`{name}`", "All of it", reason) for name, reason in refusals.OPERATORS.items()]
    for name, features in refusals.FEATURES.items():
        for feature in features:
            parts = ", ".join(f"`{part}`" for part in [*feature.attributes, *feature.inputs.values()])
            rows.append((f"`{name}`", parts, feature.reason))
    lines = [f"| {name} | {parts} | {reason[0].upper()}{reason[1:]} |" for name, parts, reason in sorted(rows)]
    return "\n".join([REFUSED, "| Operator | What is refused | Why |", "| --- | --- | --- |", *lines, ""])


def library_types(name: str) -> str:
    return " ".join(words for kind, words in KINDS.items() if kind in OPERATORS[name].kinds)


def library_call(name: str) -> tuple[str, str]:
    """The arguments, and the first line of the docstring."""
    operator = OPERATORS[name]
    parameters = [each for each in operator.signature.parameters.values() if each.kind != each.KEYWORD_ONLY]
    arguments = ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
    return f"`{arguments}`", (operator.body.__doc__ or "").splitlines()[0]


def onnx_types(name: str) -> str:
    domain, _, op = name.removeprefix("onnx.").rpartition(".")
    if not onnx.defs.has(op, domain):
        return "as in ONNX Runtime"
    schema = onnx.defs.get_schema(op, domain=domain)
    allowed = " ".join(max((each.types for each in schema.inputs or schema.outputs), key=len))
    return " ".join(kind for kind, words in ONNX_KINDS.items() if any(word in allowed for word in words))


def reaches(start: Any, goal: Any) -> bool:
    """Whether strop's code can get from one function to another, by the names that it mentions."""
    pending, seen = [start], {id(DECOMPOSITIONS): None}  # the nodes of a subgraph answer for themselves
    while pending:
        item = pending.pop()
        if item is goal:
            return True
        if id(item) not in seen:
            seen[id(item)] = item
            pending += mentions(item)
    return False


def mentions(item: Any) -> list[Any]:
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, MethodType):
        return [item.__func__, *vars(item.__self__).values()]
    if isinstance(item, dict | list | tuple):
        return list(item.values() if isinstance(item, dict) else item)
    if not isinstance(item, type | FunctionType) or not item.__module__.startswith("strop"):
        return []
    if isinstance(item, type):
        return list(vars(item).values())
    names = set(names_in(item.__code__))
    found = [item.__globals__.get(name) for name in names] + [cell.cell_contents for cell in item.__closure__ or ()]
    return found + [vars(module).get(name) for module in found if isinstance(module, ModuleType) for name in names]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)


if __name__ == "__main__":
    PAGE.write_text(page())
