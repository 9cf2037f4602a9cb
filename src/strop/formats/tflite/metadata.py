"""What a file says about its use: labels, input scaling, and the details that an interpreter reports."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.flatbuffer import Schema, Table

MAX_LABEL_BYTES = 16 << 20
ZIP_END = struct.Struct("<4s8xIIH")
LABEL_FILES = (2, 3)  # AssociatedFileType: labels of an axis, and of values
SCHEMA = Schema(
    {
        "ModelMetadata": "- - - subgraph_metadata:[SubGraphMetadata]",
        "SubGraphMetadata": "- - input_tensor_metadata:[TensorMetadata] output_tensor_metadata:[TensorMetadata]",
        "TensorMetadata": "- - - - process_units:[ProcessUnit] - associated_files:[AssociatedFile]",
        "ProcessUnit": "options:ProcessUnitOptions",
        "NormalizationOptions": "mean:[f32] std:[f32]",
        "AssociatedFile": "name:str - type:i8",
    },
    {},
    {"ProcessUnitOptions": "NONE NormalizationOptions"},
    b"M001",
)


def find_archive(data: bytes) -> memoryview:
    """The zip archive that ends the file, if there is one."""
    if len(data) < ZIP_END.size or ZIP_END.unpack_from(data, len(data) - ZIP_END.size)[0] != b"PK\5\6":
        return memoryview(b"")
    import zipfile

    try:
        start = min(member.header_offset for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return memoryview(b"")
    return memoryview(data)[max(start, 0) :]


def describe_use(stored: Any, archive: memoryview, inputs: Sequence[str]) -> dict[str, Any]:
    """The file's "labels" and "normalization", if it has them. Damage only loses them: a model runs without."""
    try:
        subgraphs = SCHEMA.read(stored, "ModelMetadata")["subgraph_metadata"] if stored else None
    except ModelError:
        subgraphs = None
    described = subgraphs[0] if subgraphs else SCHEMA.defaults("SubGraphMetadata")
    normalization = {
        name: unit["options"][1]
        for name, tensor in zip(inputs, described["input_tensor_metadata"] or ())
        for unit in tensor["process_units"] or ()
        if unit["options"] and unit["options"][1].get("mean") and unit["options"][1].get("std")
    }
    files = [file for tensor in described["output_tensor_metadata"] or () for file in tensor["associated_files"] or ()]
    labels = _labels(archive, [file["name"] for file in files if file["type"] in LABEL_FILES]) if archive else None
    return {key: found for key, found in (("labels", labels), ("normalization", normalization)) if found}


def _labels(archive: memoryview, named: list[str]) -> list[str] | None:
    import zipfile
    import zlib

    try:
        packed = zipfile.ZipFile(io.BytesIO(archive))
        names = named or [name for name in packed.namelist() if "label" in name.lower()]
        with packed.open(names[0]) as file:
            return file.read(MAX_LABEL_BYTES).decode("utf-8-sig", "replace").splitlines()
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, OSError, RuntimeError, ValueError):
        return None


def describe_tensor(tensor: Table) -> dict[str, Any]:
    """A tensor's declaration, with nothing that refers to the file's bytes."""
    shape, quantization = tensor["shape"] or (), tensor["quantization"] or {}
    scales, zero_points = (quantization.get(key) for key in ("scale", "zero_point"))
    details: Table = quantization["details"][1] if quantization.get("details") else {}
    return {
        "name": tensor["name"] or "",
        "type": tensor["type"],
        "shape": shape,
        "shape_signature": tensor["shape_signature"],
        "scales": b"" if scales is None else scales.tobytes(),
        "zero_points": b"" if zero_points is None else zero_points.astype(np.int32).tobytes(),
        "quantized_dimension": quantization.get("quantized_dimension", 0),
        "block_size": details.get("block_size", 0),
        "sparsity": tensor["sparsity"],
        "is_variable": tensor["is_variable"],
    }
