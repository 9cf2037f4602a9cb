"""Ways to damage a model file: in its bytes, or in its structure, so that it still parses and reaches the compiler."""

import copy
import math
import re
import struct

import numpy as np
import onnx
from google.protobuf.message import Message

from strop import ModelError
from strop.formats.tflite.schema import dialect
from strop.formats.tosa.schema import SCHEMA

INTEGERS = (0, 1, -1, 2, 3, -2, 7, 16, 64, 127, 128, 255, 256, -128, 1000, 65535, 65536, 2**24, 2**31 - 1, -(2**31))
INTEGERS += (2**32, 2**62, 2**63 - 1, -(2**63))
REALS = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-45, 1e-30, 1e-8, 1e8, 1e30, 3e38, math.inf, -math.inf, math.nan)
TOKEN = re.compile(rb"-?\d+\.\d*(?:e[-+]?\d+)?|(?<![a-w%\d])-?\d+|%\w+|tosa\.\w+|(?:[su]?i|b?f)\d+|[A-Za-z_]{2,}|\S")


def mutate(kind, data, other, rng):
    """`data` with a few changes. `other` is a file of the same kind, to borrow from."""
    if rng.random() < 0.6:
        change = {"onnx": _protobuf, "mlir": _text}.get(kind, _flatbuffer)
        for _ in range(10):
            try:
                return change(kind, data, other, rng)
            except (ModelError, OverflowError, TypeError, ValueError):  # the field cannot hold that
                continue
    for _ in range(rng.choice((1, 1, 2, 4, 8))):
        data = _bytes(data, other, rng)
    return data


def _bytes(data, other, rng):
    at, size = rng.randrange(len(data) or 1), rng.choice((1, 2, 4, 16))
    match rng.randrange(8):
        case 0:
            return data[:at] + data[at + size :] if rng.random() < 0.5 else data[:at]
        case 1:
            return data[:at] + other[rng.randrange(len(other)) :][: 4 * size] + data[at:]
        case 2 | 3:
            return _number_in(data, rng)
        case 4 | 5:
            return data[:at] + bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]) + data[at + 1 :]
    return data[:at] + rng.randbytes(size) + data[at + size :]


def _number_in(data, rng):
    """One aligned element of a buffer becomes an extreme number."""
    size = rng.choice((1, 4, 4, 8))
    at, new = rng.randrange(len(data) or 1) // size * size, (rng.choice(INTEGERS) % 256**size).to_bytes(size, "little")
    new = struct.pack("<f", rng.choice(REALS)) if size == 4 and rng.random() < 0.2 else new
    return (data[:at] + new + data[at + size :])[: len(data)]


def _changed(value, peers, rng):
    """Another value of the same type. `peers` are those that fields of the same name hold."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice((rng.choice(INTEGERS), value + 1, value - 1, 2 * value, rng.randrange(-3, 12)))
    if isinstance(value, float):
        return rng.choice((rng.choice(REALS), rng.choice(REALS), -value, value * 1000))
    if isinstance(value, bytes) and rng.random() < 0.8:
        return _number_in(value, rng)
    return copy.deepcopy(rng.choice(peers))


def _change_one(places, foreign, rng):
    """A place is (field name, container, key). Choosing the name first keeps long lists from taking every change."""
    name = rng.choice(sorted({name for name, _, _ in places}))
    _, container, key = rng.choice([place for place in places if place[0] == name])
    peers = [_get(each, at) for other, each, at in places + foreign if other == name]
    if isinstance(key, int) and rng.random() < 0.25:
        container.pop(key) if rng.random() < 0.5 else container.insert(key, copy.deepcopy(rng.choice(peers)))
    elif isinstance(_get(container, key), Message):
        container.ClearField(key) if isinstance(key, str) else container[key].CopyFrom(copy.copy(rng.choice(peers)))
    elif isinstance(container, Message):
        setattr(container, key, _changed(_get(container, key), peers, rng))
    else:
        container[key] = _changed(container[key], peers, rng)


def _get(container, key):
    return getattr(container, key) if isinstance(container, Message) else container[key]


def _flatbuffer(kind, data, other, rng):
    schema, root = (SCHEMA, "File") if kind == "tosa" else (dialect(kind).schema, "Model")
    tree, foreign = (_editable(schema.read(each, root)) for each in (data, other))
    members = [(name, list(enum.values())) for name, enum in schema.enums.items()]
    for _ in range(rng.choice((1, 1, 2, 3))):
        places = list(_table_places(tree, ""))
        alternatives = [
            (name, values, rng.randrange(len(values)))
            for name, container, key in places
            if isinstance(container[key], str)
            for _, values in members
            if container[key] in values
        ]
        _change_one(places, [*_table_places(foreign, ""), *alternatives], rng)
    return schema.write(tree, root)


def _editable(item):
    """Vectors as lists. A union stays a tuple."""
    if isinstance(item, dict):
        return {key: _editable(value) for key, value in item.items()}
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], dict) and not isinstance(item[0], dict):
        return item[0], _editable(item[1])
    if isinstance(item, tuple | np.ndarray):
        return item.tolist() if isinstance(item, np.ndarray) else [_editable(value) for value in item]
    return bytes(item) if isinstance(item, memoryview) else item


def _table_places(item, name):
    if isinstance(item, tuple):
        yield from _table_places(item[1], name)
    elif isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            inner = key if isinstance(key, str) else f"{name}[]"
            if item[key] is not None:
                yield inner, item, key
                yield from _table_places(item[key], inner)


def _protobuf(kind, data, other, rng):
    model, foreign = onnx.load_from_string(data), onnx.load_from_string(other)
    for _ in range(rng.choice((1, 1, 2, 3))):
        _change_one(list(_message_places(model)), list(_message_places(foreign)), rng)
    return model.SerializeToString()


def _message_places(message):
    for field, value in message.ListFields():
        single = isinstance(value, Message | bytes | str | int | float)
        for container, key in [(message, field.name)] if single else [(value, i) for i in range(len(value))]:
            yield field.full_name, container, key
            if isinstance(inner := _get(container, key), Message):
                yield from _message_places(inner)


def _text(kind, data, other, rng):
    """A token becomes another of its class, in one place or wherever it stands, which keeps types in agreement."""
    token = rng.choice([each for each in TOKEN.finditer(data) if len(each[0]) > 1 or each[0].isdigit()])
    old = token[0]
    if re.fullmatch(rb"-?\d+(\..*)?", old):
        new = repr(_changed(float(old) if b"." in old else int(old), [], rng)).encode()
        new = b"?" if rng.random() < 0.05 else new
    else:
        new = rng.choice([each for each in TOKEN.findall(data + other) if _class(each) == _class(old)])
    if rng.random() < 0.4:
        return TOKEN.sub(lambda each: new if each[0] == old else each[0], data)
    return data[: token.start()] + new + data[token.end() :]


def _class(token):
    return token[:1] == b"%", token.startswith(b"tosa."), token[-1:].isdigit(), token.isupper(), token[:1].isalpha()
