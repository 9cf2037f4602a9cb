"""Flatbuffers to plain Python data and back, by a table of fields. Every offset is checked as it is read.

A table is described as `"name:type name:type=default ..."` in slot order, with `-` for a slot that is skipped.

| Type                              | In Python                                                             |
|-----------------------------------|-----------------------------------------------------------------------|
| `bool`, `i8` to `u64`, `f32`, `f64` | a number                                                            |
| an enum                           | the member's name                                                     |
| `str`                             | a string                                                              |
| `bytes`                           | a `memoryview` of the file; written on a 16-byte boundary             |
| `<f32>`                           | a NumPy view of the file                                              |
| `[type]`                          | a tuple                                                               |
| a table                           | a dict with every field                                               |
| a union, which takes two slots    | (the member table's name, its dict); an unknown member has no fields    |

An absent scalar has its default, and anything else that is absent is `None`. A table that sets slots past those
described is a `NewerTable`.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from strop.errors import ModelError

Table = dict[str, Any]
SCALARS = {
    name: struct.Struct("<" + code)
    for name, code in zip(["bool", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f32", "f64"], "?bBhHiIqQfd")
}


class NewerTable(Table):
    """A table with a field that was added to the format after it was described here."""


def refuse_newer(table: Table, what: str) -> None:
    """For tables in which any field may change a result."""
    if isinstance(table, NewerTable):
        raise ModelError(f"{what} have a field that is newer than this strop, and that may change the results")


def numbered(names: str) -> dict[int, str]:
    """`"A B C=7 D"` as {0: "A", 1: "B", 7: "C", 8: "D"}."""
    members, number = {}, -1
    for item in names.split():
        name, _, explicit = item.partition("=")
        number = int(explicit) if explicit else number + 1
        members[number] = name
    return members


class Field(NamedTuple):
    name: str
    type: str
    slot: int
    default: Any


class Schema:
    """`enums` maps a name to `"i8 A B C=7"`: the scalar type, then the members. `unions` map to `"NONE A B"`."""

    def __init__(
        self, tables: Mapping[str, str], enums: Mapping[str, str], unions: Mapping[str, str], identifier: bytes
    ) -> None:
        self.identifier = identifier
        self.enums = {name: numbered(text.split(maxsplit=1)[1]) for name, text in enums.items()}
        self.unions = {name: numbered(text) for name, text in unions.items()}
        self.scalars = SCALARS | {name: SCALARS[text.split()[0]] for name, text in enums.items()}
        self.tables = {name: self._fields(text) for name, text in tables.items()}

    def _fields(self, text: str) -> list[Field]:
        fields, slot = [], 0
        for item in text.split():
            name, _, rest = item.partition(":")
            type, _, default = rest.partition("=")
            if name != "-":
                fields.append(Field(name, type, slot, self._default(type, default)))
            slot += 2 if type in self.unions else 1
        return fields

    def _default(self, type: str, text: str) -> Any:
        if type in self.enums:
            return text or self.enums[type].get(0)
        if type not in SCALARS:
            return None
        return float(text or 0) if type[0] == "f" else bool(int(text or 0)) if type == "bool" else int(text or 0)

    def defaults(self, table: str) -> Table:
        return {field.name: field.default for field in self.tables[table]}

    def read(self, data: bytes | memoryview, root: str) -> Table:
        reader = _Reader(self, data)
        try:
            return reader.follow(0, root)
        except (struct.error, RecursionError) as error:
            raise ModelError("the file is truncated or damaged: an offset points outside it") from error

    def write(self, table: Table, root: str) -> bytes:
        """Fields that `table` lacks keep their defaults."""
        import flatbuffers

        builder = flatbuffers.Builder()
        builder.Finish(_Writer(self, builder).table(table, root), self.identifier)
        return bytes(builder.Output())


class _Reader:
    def __init__(self, schema: Schema, data: bytes | memoryview) -> None:
        self.schema, self.data = schema, memoryview(data)
        # Offsets may share a target, so a small file could otherwise expand without bound.
        self.budget = 4 * len(data) + 4096

    def spend(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise ModelError("the file is damaged: its tables overlap")

    def scalar(self, position: int, type: str) -> Any:
        (value,) = self.schema.scalars[type].unpack_from(self.data, position)
        return self.member(value, type) if type in self.schema.enums else value

    def member(self, number: int, enum: str) -> str:
        if number not in self.schema.enums[enum]:
            raise ModelError(f"{number} is not a known {enum}: the file is damaged, or newer than this strop")
        return self.schema.enums[enum][number]

    def target(self, position: int) -> int:
        return position + self.scalar(position, "u32")

    def follow(self, position: int, type: str) -> Any:
        position = self.target(position)
        return self.table(position, type) if type in self.schema.tables else self.vector(position, type)

    def table(self, position: int, name: str) -> Table:
        fields, scalars = self.schema.tables.get(name, []), self.schema.scalars
        self.spend(4 + len(fields))
        vtable = position - self.scalar(position, "i32")
        if vtable < 0:
            raise struct.error
        used = fields[-1].slot + 1 + (fields[-1].type in self.schema.unions) if fields else 0
        count = max(self.scalar(vtable, "u16") // 2 - 2, 0)
        self.spend(max(count - used, 0))
        offsets = struct.unpack_from(f"<{count}H", self.data, vtable + 4) + (0,) * (used - count)
        table = NewerTable() if any(offsets[used:]) else {}
        for key, type, slot, default in fields:
            if not offsets[slot]:
                table[key] = default
            elif type in scalars:
                table[key] = self.scalar(position + offsets[slot], type)
            elif type in self.schema.unions:
                table[key] = self.union(position, type, offsets[slot], offsets[slot + 1])
            else:
                table[key] = self.follow(position + offsets[slot], type)
        return table

    def union(self, position: int, type: str, tag: int, offset: int) -> tuple[Any, Table] | None:
        number = self.scalar(position + tag, "u8")
        name = self.schema.unions[type].get(number)
        if not number:
            return None
        if name not in self.schema.tables:
            return name or number, self.table(self.target(position + offset), "") if offset else {}
        return name, self.follow(position + offset, name) if offset else self.schema.defaults(name)

    def vector(self, position: int, type: str) -> Any:
        count, start, element = self.scalar(position, "u32"), position + 4, type[1:-1]
        code = self.schema.scalars.get(element)
        view = self.data[start:][: count * (size := code.size if code else 4 if type[0] == "[" else 1)]
        if len(view) != count * size:
            raise struct.error
        if type == "bytes":
            return view
        self.spend(count)
        if type == "str":
            return str(view, "utf-8", "replace")
        if code is None:
            return tuple(self.follow(start + 4 * i, element) for i in range(count))
        if type[0] == "<":
            return np.frombuffer(view, code.format)
        items = struct.unpack(f"<{count}{code.format[1]}", view)
        return tuple(self.member(item, element) for item in items) if element in self.schema.enums else items


class _Writer:
    def __init__(self, schema: Schema, builder: Any) -> None:
        self.schema, self.builder = schema, builder
        self.numbers = {
            name: {member: number for number, member in members.items()}
            for name, members in (schema.enums | schema.unions).items()
        }

    def number(self, value: Any, type: str) -> Any:
        if type not in self.numbers:
            return value
        if value not in self.numbers[type]:
            raise ModelError(f"{value!r} is not a {type} of this format")
        return self.numbers[type][value]

    def table(self, table: Table, name: str) -> int:
        fields = self.schema.tables.get(name, [])
        if unknown := table.keys() - {field.name for field in fields}:
            raise ModelError(f"{name} has no field {', '.join(sorted(unknown))}")
        scalars, offsets = [], []
        for key, type, slot, default in fields:
            value = table.get(key)
            if value is None:
                continue
            if type in self.schema.unions:
                scalars.append((slot, key, "u8", self.number(value[0], type)))
                offsets.append((slot + 1, self.table(value[1], value[0])))
            elif type not in self.schema.scalars:
                offsets.append((slot, self.child(value, type)))
            elif value != default:
                scalars.append((slot, key, type, self.number(value, type)))
        self.builder.StartObject(fields[-1].slot + 2 if fields else 0)
        for slot, offset in offsets:
            self.builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, key, type, value in scalars:
            self.scalar(value, type, f"{name}.{key}")
            self.builder.Slot(slot)
        return self.builder.EndObject()

    def scalar(self, value: Any, type: str, what: str) -> None:
        code = self.schema.scalars[type]
        self.builder.Prep(code.size, 0)
        self.builder.Pad(code.size)
        try:
            code.pack_into(self.builder.Bytes, self.builder.Head(), value)
        except (struct.error, OverflowError) as error:
            raise ModelError(f"{what} cannot be {value!r}") from error

    def child(self, value: Any, type: str) -> int:
        builder, element = self.builder, type[1:-1]
        if type in self.schema.tables:
            return self.table(value, type)
        if type == "str":
            return builder.CreateString(value, errors="replace")
        if type == "bytes":
            builder.Prep(16, len(data := bytes(value)))
            return builder.CreateByteVector(data)
        if code := self.schema.scalars.get(element):
            items = [self.number(item, element) for item in value] if element in self.numbers else value
            return builder.CreateNumpyVector(np.asarray(items, code.format).ravel())
        children = [self.child(item, element) for item in value]
        builder.StartVector(4, len(children), 4)
        for offset in reversed(children):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
