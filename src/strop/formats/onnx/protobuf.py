"""The protocol-buffer wire format, and the fields of ONNX's messages that strop reads.

Byte fields come back as views of the file, so weights are never copied.
"""

from __future__ import annotations

import re
from functools import cache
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
    "Tensor": "1 dims *int, 2 data_type int, 3 segment Unread, 4 float_data *float32, 5 int32_data *int,"
    "6 string_data *str, 7 int64_data *int, 8 name str, 9 raw_data ?bytes, 10 double_data *float64,"
    "11 uint64_data *int, 13 external_data *Entry, 14 data_location int",
    "SparseTensor": "1 values Tensor, 2 indices Tensor, 3 dims *int",
    "ValueInfo": "1 name str, 2 type Type",
    "Type": "1 tensor_type TensorType, 4 sequence_type Container, 5 map_type Map, 7 opaque_type Unread,"
    "8 sparse_tensor_type TensorType, 9 optional_type Container",
    "Map": "1 key_type int, 2 value_type Type",
    "Container": "1 elem_type Type",
    "TensorType": "1 elem_type int, 2 shape Shape",
    "Shape": "1 dim *Dimension",
    "Dimension": "1 dim_value ?int, 2 dim_param str",
    "Unread": "",
}
ONE_OF = ("Type", "Dimension")  # messages that keep only the last of their fields
VARINT, FIXED64, DELIMITED, GROUP, GROUP_END, FIXED32 = range(6)
SCALARS = ("int", "str", "bytes", "float32", "float64")
WIRE_TYPES = {"int": VARINT, "float32": FIXED32, "float64": FIXED64}
LONG = 256  # bytes or items, from which NumPy is quicker
ABSENT = {"int": 0, "str": "", "float32": 0.0}
FIELDS = {
    message: {int(number): (name, kind) for number, name, kind in map(str.split, filter(None, fields.split(",")))}
    for message, fields in SCHEMA.items()
}
DEFAULTS = {
    message: {name: () if kind[0] == "*" else ABSENT.get(kind) for name, kind in fields.values()}
    for message, fields in FIELDS.items()
}


class Message:
    """Fields as attributes. Repeated floats, and many integers, are an array; other repeated fields are a list."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.__dict__ = fields

    def __getattr__(self, name: str) -> Any:  # tells type checkers that there are fields
        raise AttributeError(name)


def parse(data: memoryview, message: str, depth: int = 0) -> Message:
    if depth > 3 * limits.max_nesting + 8:  # a subgraph is three messages down: node, attribute, graph
        raise ModelError(f"subgraphs or types nest deeper than strop.limits.max_nesting ({limits.max_nesting})")
    fields, position = FIELDS[message], 0
    found: dict[str, Any] = {}
    pieces: dict[tuple[str, str], list[Any]] = {}  # lists of scalars and single messages may come in several
    while position < len(data):
        start = position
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
        if repeated and kind in SCALARS:
            items = (_varints(payload) if kind == "int" else payload) if packed else None
            if not packed and len(data) - position > LONG and (run := _run_of(key).match(data, start)):
                items, position = _items(data[start : run.end()], key), run.end()
            elif not packed:
                items = payload if kind.startswith("float") else [_decode(payload, kind)]
            pieces.setdefault((name, kind), []).append(items)
        elif repeated:
            found.setdefault(name, []).append(parse(payload, kind, depth + 1))
        elif kind in SCALARS:
            found[name] = _decode(payload, kind)
        else:
            pieces.setdefault((name, kind), []).append(payload)
    for (name, kind), parts in pieces.items():
        found[name] = _joined(parts, kind, depth)
    return Message(DEFAULTS[message] | found)


def _joined(parts: list[Any], kind: str, depth: int) -> Any:
    if kind == "int" and sum(map(len, parts)) > LONG:
        return np.concatenate(parts, dtype=np.int64)
    if kind in ("int", "str"):
        return [item for part in parts for item in (part.tolist() if isinstance(part, np.ndarray) else part)]
    whole = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
    return _floats(whole, kind) if kind in SCALARS else parse(whole, kind, depth + 1)


@cache
def _item_of(key: int) -> bytes:
    """The pattern of one item of a list that is not packed, if its key and its length take a byte each."""
    texts = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(128))
    payloads = {VARINT: rb"[\x80-\xff]{0,9}+[\x00-\x7f]", FIXED32: b".{4}", FIXED64: b".{8}", DELIMITED: texts}
    return b"(?s:%s(?:%s))" % (re.escape(bytes([key])), payloads[key & 7])


@cache
def _run_of(key: int) -> re.Pattern[bytes]:
    return re.compile(_item_of(key) + b"++")


def _items(run: memoryview, key: int) -> Any:
    """The items of a run, decoded at once: the attributes of a forest have millions. Floats stay bytes."""
    if key & 7 == VARINT:
        return _varints(run)[1::2]
    if key & 7 == DELIMITED:
        spelled = re.findall(_item_of(key), run)
        return list(map({each: _decode(each[2:], "str") for each in set(spelled)}.get, spelled))
    return np.frombuffer(run, np.uint8).reshape(-1, 5 if key & 7 == FIXED32 else 9)[:, 1:].tobytes()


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
    """The position after a group. ONNX has no groups, but a writer may add fields of its own."""
    depth = 1
    while depth:
        key, position = _varint(data, position)
        if key & 7 in (GROUP, GROUP_END):
            depth += 1 if key & 7 == GROUP else -1
        else:
            _, position = _payload(data, position, key & 7)
    return position


def _decode(payload: Any, kind: str) -> Any:
    match kind:
        case "int":
            return (payload + 2**63) % 2**64 - 2**63
        case "str":
            return str(payload, "utf-8", "replace")
        case "bytes":
            return payload
    return _floats(payload, kind).item()


def _floats(data: memoryview, kind: str) -> np.ndarray:
    if len(data) % np.dtype(kind).itemsize:
        raise _damaged(f"{len(data)} bytes are not a whole number of {kind}")
    return np.frombuffer(data, kind)


def _varints(data: memoryview) -> np.ndarray:
    """A packed run of integers, decoded at once: quantisers store whole weights this way."""
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 128)
    if len(octets) and octets[-1] >= 128:
        raise _damaged("a number does not end")
    # From its last byte, which holds the highest bits, each number takes in the bytes before it that are its own.
    numbers = octets[ends].astype(np.uint64)
    longer = np.flatnonzero(octets[ends - 1] >= 128)
    for back in range(1, 10):
        numbers[longer] = numbers[longer] << np.uint64(7) | octets[ends[longer] - back] & 127
        longer = longer[octets[ends[longer] - back - 1] >= 128]
    if len(longer):
        raise _damaged("a number does not end")
    return numbers.view(np.int64)
