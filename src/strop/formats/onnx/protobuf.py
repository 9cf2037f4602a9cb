"""The protocol-buffer wire format, and the fields of ONNX's messages that strop reads.

Byte fields come back as views of the file, so weights are never copied.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from strop import limits
from strop.errors import ModelError

# Each field is "number name kind". A kind is a scalar or another message; `*` repeats it and `?` lets it be None.
SCHEMA = {
    "Model": "1 ir_version int, 2 producer_name str, 3 producer_version str, 4 domain str, 5 model_version int,"
    "6 doc_string str, 7 graph Graph, 8 opset_import *Opset, 14 metadata_props *Entry, 25 functions *Function",
    "Opset": "1 domain str, 2 version int",
    "Entry": "1 key str, 2 value str",
    "Function": "1 name str, 4 input *str, 5 output *str, 7 node *Node, 9 opset_import *Opset, 10 domain str,"
    "11 attribute_proto *Attribute, 13 overload str",
    "Graph": "1 node *Node, 2 name str, 5 initializer *Tensor, 10 doc_string str, 11 input *ValueInfo,"
    "12 output *ValueInfo, 13 value_info *ValueInfo, 15 sparse_initializer *SparseTensor",
    "Node": "1 input *str, 2 output *str, 3 name str, 4 op_type str, 5 attribute *Attribute, 7 domain str,"
    "8 overload str",
    "Attribute": "1 name str, 2 f float32, 3 i int, 4 s str, 5 t Tensor, 6 g Graph, 7 floats *float32, 8 ints *int,"
    "9 strings *str, 14 tp Type, 20 type int, 21 ref_attr_name str, 22 sparse_tensor SparseTensor",
    "Tensor": "1 dims *int, 2 data_type int, 4 float_data *float32, 5 int32_data *int, 7 int64_data *int, 8 name str,"
    "9 raw_data ?bytes, 10 double_data *float64, 11 uint64_data *int, 13 external_data *Entry, 14 data_location int",
    "SparseTensor": "1 values Tensor, 2 indices Tensor, 3 dims *int",
    "ValueInfo": "1 name str, 2 type Type",
    "Type": "1 tensor_type TensorType, 4 sequence_type Container, 9 optional_type Container",
    "Container": "1 elem_type Type",
    "TensorType": "1 elem_type int, 2 shape Shape",
    "Shape": "1 dim *Dimension",
    "Dimension": "1 dim_value ?int, 2 dim_param str",
}
ONE_OF = ("Type", "Dimension")  # messages that keep only the last of their fields
VARINT, FIXED64, DELIMITED, GROUP, GROUP_END, FIXED32 = range(6)
SCALARS = ("int", "str", "bytes", "float32", "float64")
WIRE_TYPES = {"int": VARINT, "float32": FIXED32, "float64": FIXED64}
ABSENT = {"int": 0, "str": "", "float32": 0.0}
FIELDS = {
    message: {int(number): (name, kind) for number, name, kind in map(str.split, fields.split(","))}
    for message, fields in SCHEMA.items()
}
DEFAULTS = {
    message: {name: () if kind[0] == "*" else ABSENT.get(kind) for name, kind in fields.values()}
    for message, fields in FIELDS.items()
}


class Message:
    """Fields as attributes. Repeated floats are an array; other repeated fields are a sequence."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.__dict__ = fields

    def __getattr__(self, name: str) -> Any:  # tells type checkers that there are fields
        raise AttributeError(name)


def parse(data: memoryview, message: str, depth: int = 0) -> Message:
    if depth > 3 * limits.max_nesting + 8:  # a subgraph is three messages down: node, attribute, graph
        raise ModelError(f"subgraphs or types nest deeper than strop.limits.max_nesting ({limits.max_nesting})")
    fields, position = FIELDS[message], 0
    found: dict[str, Any] = {}
    pieces: dict[tuple[str, str], list[memoryview]] = {}  # lists of floats and single messages may come in several
    while position < len(data):
        key, position = _varint(data, position)
        payload, position = _payload(data, position, key & 7)
        if key >> 3 not in fields:
            continue
        name, spelling = fields[key >> 3]
        kind, repeated = spelling.lstrip("*?"), spelling[0] == "*"
        packed = repeated and kind in WIRE_TYPES and key & 7 == DELIMITED
        if key & 7 != WIRE_TYPES.get(kind, DELIMITED) and not packed:
            raise _damaged(f"{message}.{name} has the wrong wire type")
        if message in ONE_OF and (name, kind) not in pieces:
            found, pieces = {}, {}
        if kind.startswith("float") if repeated else kind not in SCALARS:
            pieces.setdefault((name, kind), []).append(payload)
        elif repeated:
            found.setdefault(name, []).extend(_varints(payload) if packed else [_decode(payload, kind, depth)])
        else:
            found[name] = _decode(payload, kind, depth)
    for (name, kind), parts in pieces.items():
        whole = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
        found[name] = _floats(whole, kind) if kind in SCALARS else parse(whole, kind, depth + 1)
    return Message(DEFAULTS[message] | found)


def _damaged(problem: str) -> ModelError:
    return ModelError(f"the ONNX file is damaged or cut short: {problem}")


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    number = shift = 0
    while position < len(data) and shift < 70:
        byte = data[position]
        number, shift, position = number | (byte & 127) << shift, shift + 7, position + 1
        if byte < 128:
            return number, position
    raise _damaged("a number does not end")


def _payload(data: memoryview, position: int, wire_type: int) -> tuple[Any, int]:
    if wire_type == VARINT:
        return _varint(data, position)
    if wire_type == GROUP:
        return None, _past_group(data, position)
    if wire_type == DELIMITED:
        size, position = _varint(data, position)
    elif wire_type in (FIXED32, FIXED64):
        size = 4 if wire_type == FIXED32 else 8
    else:
        raise _damaged(f"there is no wire type {wire_type}")
    if position + size > len(data):
        raise _damaged(f"a field of {size} bytes has room for {len(data) - position}")
    return data[position : position + size], position + size


def _past_group(data: memoryview, position: int) -> int:
    """ONNX has no groups, but a writer may add fields of its own."""
    depth = 1
    while depth:
        key, position = _varint(data, position)
        if key & 7 in (GROUP, GROUP_END):
            depth += 1 if key & 7 == GROUP else -1
        else:
            _, position = _payload(data, position, key & 7)
    return position


def _decode(payload: Any, kind: str, depth: int) -> Any:
    match kind:
        case "int":
            return (payload + 2**63) % 2**64 - 2**63
        case "str":
            return str(payload, "utf-8", "replace")
        case "bytes":
            return payload
        case "float32":
            return _floats(payload, kind).item()
    return parse(payload, kind, depth + 1)


def _floats(data: memoryview, kind: str) -> np.ndarray:
    if len(data) % np.dtype(kind).itemsize:
        raise _damaged(f"{len(data)} bytes are not a whole number of {kind}")
    return np.frombuffer(data, kind)


def _varints(data: memoryview) -> list[int]:
    """A packed run of integers, decoded at once: quantisers store whole weights this way."""
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 128) + 1
    lengths = np.diff(ends, prepend=0)
    if lengths.sum() != len(octets) or lengths.max(initial=0) > 10:
        raise _damaged("a number does not end")
    numbers = np.zeros(len(ends), np.uint64)
    for place in range(lengths.max(initial=0)):
        longer = lengths > place
        numbers[longer] |= (octets[(ends - lengths)[longer] + place] & 127).astype(np.uint64) << np.uint64(7 * place)
    return numbers.view(np.int64).tolist()
