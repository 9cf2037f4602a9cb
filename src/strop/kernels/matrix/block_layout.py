"""How block-quantised weights are packed, so that a product reads them as one stream.

A panel of `width` channels is a run of groups, and a group is a header and then the codes of its blocks. The header has
each field in turn, as [blocks or 1][channel]. Q4_K, for instance, has groups of 8 blocks of 32 codes:

    scales 8 x int8 | offsets 8 x int8 | scale_units float16 | offset_units float16 | 8 x 4 words of codes

A block's codes are [words][channel], the low plane before the high one. A 32-bit word has a slot for each element of
the product's depth, and each slot has a field for each of several steps, so a shift and a mask give one step's operand.
With 4 bits and a product of depth 4, the word's codes 0 to 7 lie thus, from the lowest bits up:

    0 4 | 1 5 | 2 6 | 3 7        word & 0x0F0F0F0F gives 0 1 2 3, and word >> 4 the rest
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from strop.kernels.matrix.encodings import Encoding, smallest_encoding
from strop.operators import primitives as p
from strop.operators.numbers.block_quantized import PLANES, BlockArrays, planes_of
from strop.operators.replay import compute
from strop.simd.target import Target

WORD = 4  # bytes
CHUNK = 1 << 15  # words that are rearranged at a time, so that they stay in the cache


class Field(NamedTuple):
    """One of `BlockArrays`, as a header holds it."""

    name: str
    dtype: np.dtype
    encoding: Encoding
    length: int  # for each channel


@dataclass(frozen=True)
class BlockLayout:
    bits: int
    block: int
    group: int  # blocks
    fields: tuple[Field, ...]
    zero: int | None  # if all blocks have the same, which is then no field
    depth: int = 1  # of the product that reads it
    width: int = 1

    @staticmethod
    def of(target: Target, arrays: BlockArrays, bits: int) -> BlockLayout:
        """For a single channel and a product of depth 1."""
        blocks = arrays.scales.shape[1]
        groups = next((units.shape[1] for units in (arrays.scale_units, arrays.offset_units) if units.ndim), blocks)
        zero = None if arrays.zeros.ndim else int(arrays.zeros)
        plain = {"zeros": zero, "offsets": 0, "scale_units": 1, "offset_units": 1}
        fields = []
        for name, array in zip(arrays._fields[1:], arrays[1:]):
            if array.ndim or array != plain[name]:
                encoding = smallest_encoding(target, array)
                count = 1 if name.endswith("units") else blocks // groups
                fields.append(Field(name, encoding.stored or array.dtype, encoding, count))
        fields.sort(key=lambda field: -field.dtype.itemsize)  # which keeps each aligned
        return BlockLayout(bits, arrays.codes.shape[1] * 8 // bits // blocks, blocks // groups, tuple(fields), zero)

    def has(self, name: str) -> bool:
        return name in self.places

    @cached_property
    def places(self) -> dict[str, tuple[Field, int]]:
        """Each field, and the byte at which it starts in a group."""
        sizes = [field.length * field.dtype.itemsize * self.width for field in self.fields]
        return {field.name: (field, sum(sizes[:i])) for i, field in enumerate(self.fields)}

    @property
    def words(self) -> list[int]:
        """Of one channel in one block, in each plane."""
        return [self.block * bits // 32 for bits in PLANES[self.bits]]

    @property
    def header_bytes(self) -> int:
        """The codes after it start at a whole word."""
        size = sum(field.length * field.dtype.itemsize for field in self.fields)
        return self.width * (size + -size % WORD if self.width % WORD else size)

    @property
    def block_bytes(self) -> int:
        return sum(self.words) * WORD * self.width

    @property
    def group_bytes(self) -> int:
        return self.header_bytes + self.group * self.block_bytes

    def panel_bytes(self, blocks: int) -> int:
        return blocks // self.group * self.group_bytes

    def shifts(self, bits: int) -> np.ndarray:
        """Where each code of a plane's word lies."""
        step, slot = np.divmod(np.arange(32 // bits, dtype=np.uint32), self.depth)
        return slot * (32 // self.depth) + step * bits

    def word_places(self, plane: int, blocks: int) -> np.ndarray:
        """The words of a panel that hold a plane of its first channel, in order."""
        group, block = np.divmod(np.arange(blocks), self.group)
        starts = (group * self.group_bytes + self.header_bytes + block * self.block_bytes) // WORD
        return (starts[:, None] + (sum(self.words[:plane]) + np.arange(self.words[plane])) * self.width).ravel()

    def pack(self, arrays: BlockArrays) -> np.ndarray:
        """Words, as [panels, groups, words of a group]."""
        channels, blocks = arrays.scales.shape
        groups = blocks // self.group
        table = np.zeros((-(-channels // self.width), groups, self.group_bytes // WORD), np.uint32)
        for field in self.fields:
            numbers = np.broadcast_to(getattr(arrays, field.name), (channels, groups * field.length))
            _spread(_encoded(field, numbers), self._field(table, field))
        for i, (plane, bits) in enumerate(zip(planes_of(arrays.codes, self.bits), PLANES[self.bits])):
            words = np.ascontiguousarray(plane).view("<u4")
            in_order = self.depth == 1 or bits * self.depth == 32
            _spread(words if in_order else _moved_fields(words, bits, self.shifts(bits)), self._plane(table, i))
        return table

    def unpack(self, words: np.ndarray, blocks: int) -> np.ndarray:
        """The weights of all the panels' channels, as float32."""
        table = words.reshape(-1, blocks // self.group, self.group_bytes // WORD)
        channels, groups = len(table) * self.width, table.shape[1]

        def by_channel(part: np.ndarray) -> np.ndarray:
            return np.moveaxis(part, -1, 1).reshape(channels, groups, -1, 1)

        def numbers(name: str, default: int | None) -> np.ndarray:
            if not self.has(name):
                return np.array(default, np.float32)
            field = self.places[name][0]
            return field.encoding.decode(by_channel(self._field(table, field))).astype(np.float32)

        codes = np.zeros((channels, groups, self.group, self.block), np.float32)
        for i, bits in enumerate(PLANES[self.bits]):
            plane = by_channel(self._plane(table, i)) >> self.shifts(bits) & (1 << bits) - 1
            codes += plane.reshape(codes.shape) << 4 * i
        scales, offsets = numbers("scales", 1) * numbers("scale_units", 1), numbers("offsets", 0)
        weights = (codes - numbers("zeros", self.zero)) * scales + offsets * numbers("offset_units", 1)
        return weights.reshape(channels, -1)

    def _field(self, table: np.ndarray, field: Field) -> np.ndarray:
        """A view as [panels, groups, count, channel]."""
        start = self.places[field.name][1]
        part = table.view(np.uint8)[..., start : start + field.length * field.dtype.itemsize * self.width]
        return part.view(field.dtype).reshape(*table.shape[:2], field.length, self.width)

    def _plane(self, table: np.ndarray, plane: int) -> np.ndarray:
        """A view as [panels, groups, blocks, words, channel]."""
        words = table[..., self.header_bytes // WORD :].reshape(*table.shape[:2], self.group, -1, self.width)
        start = sum(self.words[:plane])
        return words[:, :, :, start : start + self.words[plane]]


def _encoded(field: Field, numbers: np.ndarray) -> np.ndarray:
    return compute(lambda: [field.encoding.encode(p.constant(np.ascontiguousarray(numbers)))])[0]


def _spread(rows: np.ndarray, panels: np.ndarray) -> None:
    """Copy a row for each channel into [panels, ..., channel]."""
    by_channel, (whole, rest) = np.moveaxis(panels, -1, 1), divmod(len(rows), panels.shape[-1])
    by_channel[:whole] = rows[: len(rows) - rest].reshape(whole, *by_channel.shape[1:])
    if rest:
        by_channel[whole, :rest] = rows[-rest:].reshape(rest, *by_channel.shape[2:])


def _moved_fields(words: np.ndarray, bits: int, shifts: np.ndarray) -> np.ndarray:
    result = np.zeros_like(words)
    for start in range(0, len(words), rows := max(CHUNK // words.shape[1], 1)):
        for i, shift in enumerate(shifts):
            result[start : start + rows] |= (words[start : start + rows] >> i * bits & (1 << bits) - 1) << shift
    return result
