"""ELF objects for x86-64 or AArch64, linked into one block that runs from any page of any system.

Generated code has no globals and calls nothing outside itself, so all that needs linking is the distance from an
instruction to a constant or another function. LLVM's own loaders differ by system, and end the process on a failure.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

HEADER = struct.Struct("<18xH20xQ12xH")  # the machine, and the place and number of sections
SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("_", "u1"), ("section", "<u2"), ("value", "<i8"), ("size", "<i8")])
RELOCATION = np.dtype([("offset", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
SYMBOLS, RELOCATIONS = 2, 4  # types of section
WRITABLE, LOADED = 1, 2  # flags of a section
X86_64, AARCH64 = 62, 183


class Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class Field(NamedTuple):
    """Where a relocation's value goes in a 32-bit word: without its `dropped` low bits, in pieces of (first, count)."""

    measure: str  # "distance" from the word, the same in "pages" of 4 kB, or the "offset" within such a page
    dropped: int
    pieces: tuple[tuple[int, int], ...]


class Linked(NamedTuple):
    block: bytes
    offsets: dict[str, int]  # of public symbols


WORD = Field("distance", 0, ((0, 32),))
FIELDS = {
    X86_64: {2: WORD, 4: WORD},  # PC32, PLT32
    AARCH64: {
        261: WORD,  # PREL32
        275: Field("pages", 0, ((29, 2), (5, 19))),  # ADR_PREL_PG_HI21
        277: Field("offset", 0, ((10, 12),)),  # ADD_ABS_LO12_NC
        **dict.fromkeys((282, 283), Field("distance", 2, ((0, 26),))),  # JUMP26, CALL26
        **{kind: Field("offset", i, ((10, 12),)) for i, kind in enumerate((278, 284, 285, 286, 299))},  # LDST8 to 128
    },
}


def can_link(code: bytes) -> bool:
    return code.startswith(b"\x7fELF\x02\x01") and HEADER.unpack_from(code)[0] in FIELDS


def link(*objects: bytes) -> Linked:
    """The objects may use each other's symbols. `ValueError` names what cannot be linked."""
    block, public = bytearray(), dict[str, int]()
    placed = [_Placed(code, block, public) for code in objects]
    listed = [each for one in placed for each in one.relocations(public)]
    if listed:
        machine = HEADER.unpack_from(objects[0])[0]
        kinds, sites, goals = map(np.concatenate, zip(*listed))
        for kind in set(kinds.tolist()):
            if kind not in FIELDS[machine]:
                raise ValueError(f"it has a relocation of type {kind}")
            _relocate(block, FIELDS[machine][kind], sites[kinds == kind], goals[kinds == kind])
    return Linked(bytes(block), public)


class _Placed:
    """An object whose sections have been added to the block, and whose public symbols to the table of those."""

    def __init__(self, code: bytes, block: bytearray, public: dict[str, int]) -> None:
        _, start, count = HEADER.unpack_from(code)
        self.code = code
        self.sections = [Section(*SECTION.unpack_from(code, start + i * SECTION.size)) for i in range(count)]
        self.starts = _side_by_side(code, self.sections, block)
        table = next(section for section in self.sections if section.type == SYMBOLS)
        symbols = _records(code, table, SYMBOL)
        self.places = self.starts[np.where(symbols["section"] < count, symbols["section"], 0)] + symbols["value"]
        self.undefined: dict[int, str] = {}
        for i, (name_offset, _, _, section, _, _) in enumerate(symbols[table.info :].tolist(), table.info):
            at = self.sections[table.link].offset + name_offset
            name = code[at : code.index(0, at)].decode()
            if section:
                public[name] = int(self.places[i])
            else:
                self.undefined[i] = name

    def relocations(self, public: dict[str, int]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each section, the types of its relocations, their places in the block, and what they point to."""
        for i, name in self.undefined.items():
            if name not in public:
                raise ValueError(f"it calls {name}, which it does not define")
            self.places[i] = public[name]
        for section in self.sections:
            if section.type == RELOCATIONS and self.sections[section.info].flags & LOADED:
                listed = _records(self.code, section, RELOCATION)
                sites = self.starts[section.info] + listed["offset"]
                yield listed["type"], sites, self.places[listed["symbol"]] + listed["addend"]


def _side_by_side(code: bytes, sections: list[Section], block: bytearray) -> np.ndarray:
    """Add the sections to the block, and give where each starts."""
    starts = np.zeros(len(sections), np.int64)
    for i, section in enumerate(sections):
        if section.flags & LOADED and section.size:
            if section.flags & WRITABLE:
                raise ValueError("it has global variables")
            block += bytes(-len(block) % max(section.alignment, 64))
            starts[i] = len(block)
            block += code[section.offset : section.offset + section.size]
    return starts


def _records(code: bytes, section: Section, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(code, dtype, section.size // dtype.itemsize, section.offset)


def _relocate(block: bytearray, field: Field, sites: np.ndarray, goals: np.ndarray) -> None:
    values = {"distance": goals - sites, "pages": (goals >> 12) - (sites >> 12), "offset": goals & 0xFFF}[field.measure]
    values >>= field.dropped
    words = np.ndarray((len(block) - 3,), "<u4", block, strides=(1,))
    if field.measure != "offset" and np.abs(values).max() >> sum(count for _, count in field.pieces) - 1:
        raise ValueError("it is too large")
    for first, count in field.pieces:
        words[sites] |= ((values & (1 << count) - 1) << first).astype(np.uint32)
        values >>= count
