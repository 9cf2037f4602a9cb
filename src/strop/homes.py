"""Where things live that stored data names. A pickle may open in a process that has imported none of them.

Stored data holds only the names on the left, so a module may move as long as its line here follows it.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

# By the prefix of their names, the packages that define operators.
OPERATORS = {
    "ops": "strop.ops",
    "tflite": "strop.formats.tflite",
    "circle": "strop.formats.tflite",
    "onnx": "strop.formats.onnx",
    "container": "strop.formats.onnx",
    "tosa": "strop.formats.tosa",
    "aten": "strop.formats.aten",
}

# The classes whose objects a pickled model holds as plain data. An object is stored as the attributes that its class
# takes as arguments, so an argument that is added later needs a default.
STORED = {
    "Options": "strop.runtime.options",
    "Settings": "strop.settings",
    "Workload": "strop.settings",
    "Part": "strop.runtime.summary",
    "Placement": "strop.runtime.placement",
    # Graphs
    "Graph": "strop.ir.graph",
    "Node": "strop.ir.graph",
    "Value": "strop.ir.graph",
    "Variable": "strop.ir.graph",
    "TensorType": "strop.ir.types",
    "Quantization": "strop.ir.types",
    "Expr": "strop.ir.dims",
    "Atom": "strop.ir.dims",
    "DataName": "strop.ir.names",
    "InnerName": "strop.ir.names",
    "TosaType": "strop.formats.tosa.types",
    "FileGraph": "strop.formats.tflite.records",
    "FileNode": "strop.formats.tflite.records",
    "FileTensor": "strop.formats.tflite.records",
    "Operand": "strop.formats.aten.arguments",
    "Token": "strop.formats.aten.arguments",
    # Readers and rewrites of a `Source`
    "Checkpoint": "strop.generation.checkpoints",
    "Overridden": "strop.compat.rewrites",
    "Replaced": "strop.compat.rewrites",
    "Selected": "strop.compat.rewrites",
    "Stepped": "strop.generation.step",
}


def import_operators(names: Iterable[str]) -> None:
    """Have these operators registered, if they are strop's own."""
    for prefix in {name.partition(".")[0] for name in names} & OPERATORS.keys():
        importlib.import_module(OPERATORS[prefix])


def stored_class(name: str) -> Any:
    return getattr(importlib.import_module(STORED[name]), name)
