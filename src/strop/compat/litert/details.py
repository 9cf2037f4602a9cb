"""The dicts that LiteRT describes tensors and operators with, from a model's metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

# LiteRT reports the types that NumPy lacks as these.
STAND_INS = {"INT4": np.int8, "INT2": np.int8, "UINT4": np.uint8, "RESOURCE": np.object_}


def numpy_type(tensor: dict[str, Any]) -> type:
    name = tensor["type"]
    if name in STAND_INS or hasattr(np, name.lower()):
        return STAND_INS.get(name) or getattr(np, name.lower())
    from strop.formats.tflite.storage import dtype_of

    return dtype_of(name).type


def tensor_details(tensor: dict[str, Any], index: int, shape: Sequence[int]) -> dict[str, Any]:
    scales, zero_points = np.frombuffer(tensor["scales"], np.float32), np.frombuffer(tensor["zero_points"], np.int32)
    return {
        "name": tensor["name"],
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(tensor["shape_signature"] or shape, np.int32),
        "dtype": numpy_type(tensor),
        "quantization": (scales.item(), zero_points.item()) if scales.size == zero_points.size == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales.copy(),
            "zero_points": np.resize(zero_points, scales.size),
            "quantized_dimension": tensor["quantized_dimension"] if scales.size or tensor["block_size"] else 0,
            "block_size": tensor["block_size"],
        },
        "sparsity_parameters": _sparsity(tensor["sparsity"]) if tensor["sparsity"] else {},
    }


def _sparsity(table: dict[str, Any]) -> dict[str, Any]:
    levels = [
        {"format": 0, "dense_size": level["dense_size"]}
        if level["format"] == "DENSE"
        else {"format": 1}
        | {key: level[key][1]["values"].astype(np.int32) for key in ("array_segments", "array_indices")}
        for level in table["dim_metadata"]
    ]
    orders = {key: np.array(table[key], np.int32) for key in ("traversal_order", "block_map") if table[key] is not None}
    return orders | {"dim_metadata": levels}


def operator_details(subgraph: dict[str, Any]) -> list[dict[str, Any]]:
    def types(indices: Sequence[int]) -> list[type]:
        return [numpy_type(subgraph["tensors"][i]) for i in indices if i != -1]

    return [
        {
            "index": index,
            "op_name": op.partition(".")[2].removeprefix("custom."),
            "inputs": np.array(inputs, np.int32),
            "outputs": np.array(outputs, np.int32),
            "operand_types": types(inputs),
            "result_types": types(outputs),
        }
        for index, (op, inputs, outputs) in enumerate(subgraph["operators"])
    ]
