"""The `.pt2` files of `torch.export.save`: zip archives of JSON and raw tensors. Their pickles are never opened."""

from __future__ import annotations

import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from strop import limits
from strop.errors import ModelError
from strop.formats.aten.arguments import DTYPES, Token, dtype_named
from strop.formats.aten.builder import Body, Builder, Declared
from strop.formats.aten.signature import Input, Signature, build_program
from strop.ir import Graph, TensorType
from strop.ir.check import check_type

SCHEMA = 8  # the major version of the JSON
STRIDED, KEYWORD = 7, 2
MEMORY_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}
SCALARS = {"as_sym_int": np.int64, "as_sym_bool": bool, "as_sym_float": float}
PLAIN = ("as_int", "as_ints", "as_int_lists", "as_bool", "as_bools", "as_string", "as_strings")
LISTS = ("as_tensors", "as_optional_tensors", "as_floats", "as_sym_ints", "as_sym_bools", "as_sym_floats")
LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of two fields that come before the data
DAMAGE = (
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    struct.error,
)


class _Reader(io.RawIOBase):
    """Bytes as a file, without the copy that `BytesIO` makes."""

    def __init__(self, data: memoryview) -> None:
        self.data, self.position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max((0, self.position, len(self.data))[whence] + offset, 0)
        return self.position

    def read(self, size: int = -1) -> bytes:
        piece = self.data[self.position : None if size < 0 else self.position + size]
        self.position += len(piece)
        return bytes(piece)


class _Archive:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data)
        self.zip = zipfile.ZipFile(_Reader(self.data))
        self.members = {each.filename.partition("/")[2]: each for each in self.zip.infolist()}

    def read(self, name: str) -> bytes | memoryview:
        """A member that is stored plain, as PyTorch stores them all, is not copied."""
        if name not in self.members:
            raise ModelError(f"the archive lacks {name!r}")
        member = self.members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise ModelError(f"{name!r} is encrypted, or compressed in an unusual way")
        if member.compress_type == zipfile.ZIP_DEFLATED:
            if member.file_size > limits.max_tensor_bytes:
                raise ModelError(f"{name!r} unpacks to more than strop.limits.max_tensor_bytes")
            try:
                return self.zip.read(member)
            except zlib.error as error:
                raise ModelError(f"{name!r} is damaged: {error}") from error
        start = (
            member.header_offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(self.data, member.header_offset))
        )
        return self.data[start : start + member.file_size]

    def json(self, name: str) -> Any:
        return json.loads(bytes(self.read(name)))

    def tensor(self, folder: str, name: str, entry: Any) -> np.ndarray:
        if entry["use_pickle"]:
            raise ModelError(f"{name!r} is pickled, as tensor subclasses are, and strop runs no code from a file")
        meta, data = entry["tensor_meta"], self.read(f"data/{folder}/{entry['path_name']}")
        dtype = _dtype(meta["dtype"])
        shape, strides, (offset,) = (
            [size["as_int"] for size in sizes] for sizes in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
        )
        check_type(TensorType(dtype, shape), f"tensor {name!r}")
        if 0 in shape:
            return np.empty(shape, dtype)
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if min([offset, *strides]) < 0 or (last + 1) * dtype.itemsize > len(data):
            raise ModelError(f"the {len(data)} bytes of {name!r} do not hold {TensorType(dtype, shape)}")
        array = np.ndarray(shape, dtype, data, offset * dtype.itemsize, [step * dtype.itemsize for step in strides])
        return array if array.flags.aligned else array.copy()


def read_archive(data: bytes | memoryview) -> Graph:
    try:
        return _read(_Archive(data))
    except DAMAGE as error:
        raise ModelError(f"the .pt2 file is damaged: {type(error).__name__}: {error}") from error


def _read(archive: _Archive) -> Graph:
    if "models/model.json" not in archive.members:
        raise ModelError("it has no exported program; a package of AOTInductor's holds only compiled code")
    if "data/weights/model_weights_config.json" not in archive.members:
        raise ModelError("its weights are pickled; load it and save it again with PyTorch 2.9 or later")
    if bytes(archive.read("byteorder")) != b"little":
        raise ModelError("it was saved on a big-endian machine")
    program = archive.json("models/model.json")
    if (version := program["schema_version"]["major"]) != SCHEMA:
        raise ModelError(f"its schema has version {version}, and strop reads version {SCHEMA}")
    graph, specs = program["graph_module"]["graph"], program["graph_module"]["signature"]
    stored = {
        name: (folder, entry)
        for folder in ("weights", "constants")
        for name, entry in archive.json(f"data/{folder}/model_{folder}_config.json")["config"].items()
    }
    inputs: list[Any] = []
    for spec, argument in zip(specs["input_specs"], graph["inputs"], strict=True):
        kind, fields = _only(spec)
        if kind in ("token", "custom_obj"):
            raise ModelError("it has side effects or holds TorchScript objects, which are not supported")
        if kind == "constant_input" or not (declared := _declare(graph, argument)):
            inputs.append(_argument(argument, {}))
        elif kind == "user_input":
            sizes = _sizes(graph, declared[0])
            inputs.append(Input(declared[0], [each.get("as_int", _text(each)) for each in sizes]))
        else:
            folder, entry = stored[target := fields[f"{kind}_name"]]
            inputs.append(Input(declared[0], (), archive.tensor(folder, target, entry), target))
    writes = [_written(*_only(spec)) for spec in specs["output_specs"]]
    ranges = {name: (span["min_val"], span["max_val"]) for name, span in program["range_constraints"].items()}
    return build_program(Signature(inputs, writes, ranges, program.get("guards_code", [])), _body(graph))


def _written(kind: str, fields: Any) -> str | None:
    if kind != "user_output" and not kind.endswith("_mutation"):
        raise ModelError(f"it has an output of the kind {kind!r}, which is for training")
    return fields.get(f"{kind.removesuffix('_mutation')}_name")


def _sizes(graph: Any, declared: Declared) -> list[Any]:
    if declared.scalar:
        return [graph["sym_int_values"][declared.name]]
    return list(graph["tensor_values"][declared.name]["sizes"])


def _body(graph: Any) -> Body:
    return Body(partial(_build, graph))


def _build(graph: Any, builder: Builder, operands: Sequence[Any]) -> list[Any]:
    found: dict[str, Any] = {}
    for argument, operand in zip(graph["inputs"], operands, strict=True):
        found |= {declared.name: operand for declared in _declare(graph, argument)}
    for node in graph["nodes"]:
        given = [(each, _argument(each["arg"], found)) for each in node["inputs"]]
        args = [value for each, value in given if each.get("kind") != KEYWORD]
        kwargs = {each["name"]: value for each, value in given if each.get("kind") == KEYWORD}
        results = [declared for output in node["outputs"] for declared in _declare(graph, output)]
        values = builder.call(_operator(node["target"]), args, kwargs, results)
        found |= {declared.name: value for declared, value in zip(results, values)}
    return [_argument(output, found) for output in graph["outputs"]]


def _operator(target: str) -> str:
    if target.startswith("torch.ops."):
        return target.removeprefix("torch.ops.").replace("prims.", "aten.prims.")
    return f"aten.scalar.{target.rpartition('.')[2]}"


def _only(union: Any) -> tuple[str, Any]:
    ((kind, content),) = union.items()
    return kind, content


def _argument(argument: Any, found: dict[str, Any]) -> Any:
    kind, content = _only(argument)
    if kind in PLAIN:
        return content
    if kind in LISTS:
        return [_argument({kind.removesuffix("s"): each}, found) for each in content]
    match kind:
        case "as_none":
            return None
        case "as_float":
            return float(content)  # infinities and NaN are strings
        case "as_complex":
            return complex(float(content["real"]), float(content["imag"]))
        case "as_tensor":
            return found[content["name"]]
        case "as_name":
            return found[content]
        case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
            return _argument(content, found)
        case "as_scalar_type":
            return Token(_dtype(content).name)
        case "as_memory_format":
            return Token(MEMORY_FORMATS[content])
        case "as_layout" if content == STRIDED:
            return Token("strided")
        case "as_device":
            return "cpu"
        case "as_graph":
            return _body(content["graph"])
    raise ModelError(f"an argument of the kind {kind!r} is not supported")


def _declare(graph: Any, argument: Any) -> list[Declared]:
    """The variables that an input or a node's output defines."""
    kind, content = _only(argument)
    if kind in SCALARS and "as_name" in content:
        return [Declared(content["as_name"], TensorType(SCALARS[kind], ()), scalar=True)]
    tensors = {"as_tensor": [content], "as_tensors": content}.get(kind, [])
    return [_declare_tensor(each["name"], graph["tensor_values"][each["name"]]) for each in tensors]


def _declare_tensor(name: str, meta: Any) -> Declared:
    if meta["layout"] != STRIDED:
        raise ModelError(f"{name} is not a dense tensor")
    shape = [size.get("as_int", f"{name}_{axis}") for axis, size in enumerate(meta["sizes"])]
    sizes, strides = ([_hint(each) for each in meta[key]] for key in ("sizes", "strides"))
    steps = [(stride, math.prod(sizes[axis + 1 :])) for axis, stride in enumerate(strides) if sizes[axis] != 1]
    contiguous = all(stride == dense for stride, dense in steps)
    return Declared(name, TensorType(_dtype(meta["dtype"]), shape), False, tuple(strides), contiguous)


def _text(size: Any) -> str | None:
    return size.get("as_expr", {}).get("expr_str")


def _hint(size: Any) -> int:
    """The size in the example that was exported. One that depends on data has none, and counts as 1."""
    return int(size["as_int"] if "as_int" in size else (size["as_expr"].get("hint") or {}).get("as_int", 1))


def _dtype(number: int) -> np.dtype:
    return dtype_named(DTYPES.get(number, f"type {number}"))
