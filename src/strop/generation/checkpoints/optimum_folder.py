"""The weights of an encoder-decoder model, from the ONNX files that optimum exports.

Their graphs copy the whole cache at each step, and once for each beam, so only their tensors are taken. The exporter
renames those that it folds or finds twice, but each node is named after its layer: the constant of `/layers.0/fc1/Add`
is `layers.0.fc1.bias`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest

import numpy as np

from strop import formats
from strop.errors import ModelError
from strop.generation.checkpoints.tensors import Tensor, Tensors
from strop.ir import Graph, Value
from strop.storage.external import Folder

ROLES = {  # of a node's operands
    "MatMul": (None, "weight"),
    "Mul": ("weight", "weight"),
    "Add": ("bias", "bias"),
    "Gather": ("weight",),
    "Conv": (None, "weight", "bias"),
    "LayerNormalization": (None, "weight", "bias"),
}
OUTSIDE_LAYERS = {"encoder.bias": "encoder.embed_positions.weight", "bias": "final_logits_bias"}
QUANTIZED = ("MatMulInteger", "MatMulNBits", "DequantizeLinear", "DynamicQuantizeMatMul")


def open_tensors(files: Folder, encoder: str, decoder: str) -> Tensors:
    readers = {}
    for file, prefix in ((encoder, "encoder."), (decoder, "")):
        for name, array in _named_arrays(formats.read(files.file(file).data.data, files, any_operators=True), file):
            name = prefix + re.sub(r"^(model\.)?(encoder\.)?", "", name)
            readers[OUTSIDE_LAYERS.get(name, name)] = partial(Tensor, array)
    return Tensors(readers)


def _named_arrays(graph: Graph, file: str) -> Iterator[tuple[str, np.ndarray]]:
    for node in graph.walk():
        kind = node.op.rpartition(".")[2]
        if kind in QUANTIZED:
            raise ModelError(f"{file} is quantised; give the float export, with `precision=8`")
        layer = node.name.strip("/").split("/")[:-1]
        for value, role in zip_longest(node.inputs, ROLES.get(kind, ())):
            array = None if value is None else _constant(value)
            if array is not None and array.dtype.kind == "f" and array.size > 1:
                yield value.name, array
                if role:
                    yield ".".join([*layer, role]), array.T if kind == "MatMul" else array


def _constant(value: Value) -> np.ndarray | None:
    """Equal tensors are stored once, and the others are an `Identity` of that one."""
    if value.data is not None or value.producer is None:
        return value.data
    kind = value.producer.op.rpartition(".")[2]
    source = _constant(value.producer.inputs[0]) if kind in ("Identity", "Transpose") else None
    return source.T if source is not None and kind == "Transpose" else source
