"""Calls through ctypes. They cost microseconds, and assume nothing of how CPython or NumPy lay out objects."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.codegen.interface import Interface
from strop.devices.native.entering import Binding
from strop.devices.native.records import WORD, address, record
from strop.devices.protocol import Call
from strop.errors import InputError
from strop.simd.llvm import Library
from strop.storage.memory import RecentSizes, aligned_bytes


class ForeignCalls:
    """Makes the calls of one program, as `Builtins` does."""

    def __init__(self, library: Library, dtypes: Sequence[np.dtype], interface: Interface) -> None:
        # This kind of prototype raises what a signal's handler has raised meanwhile.
        self.enter = ctypes.PYFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(library["enter"])
        self.dtypes, self.inputs, self.problems = dtypes, len(interface.inputs), interface.problems
        self.partners = {self.inputs + output: source for source, output in interface.in_place}
        self.arenas: list[np.ndarray] = []
        self.recent = RecentSizes()

    def make(self, binding: Binding) -> Call:
        words, types = record(binding.words, binding.keeps), list(zip(binding.shapes, self.dtypes))

        def run(*given: Any) -> list[np.ndarray] | None:
            if len(given) != (len(types) if binding.into else self.inputs):
                return None
            arrays: list[Any] = [*given, *[None] * (len(types) - len(given))]
            for i, (shape, dtype) in enumerate(types):
                if i >= self.inputs and arrays[i] is None:
                    arrays[i] = np.empty(shape, dtype)
                elif not _suits(arrays[i], shape, dtype, written=i >= self.inputs):
                    return None
            if any(arrays[i].tobytes() != value.tobytes() for i, value in binding.pinned.items()):
                return None
            if binding.into and self._overlap(arrays):
                return None
            arena, io = self._take_arena(binding.arena_bytes), np.array([address(each) for each in arrays], WORD)
            status = self.enter(address(words), address(arena), address(io))
            if self.recent.keeps(arena.size, binding.arena_bytes):
                self.arenas.append(arena)
            if status:
                raise InputError(self.problems[status - 1])
            return arrays[self.inputs :]

        return run

    def _overlap(self, arrays: Sequence[np.ndarray]) -> bool:
        return any(
            np.may_share_memory(arrays[i], arrays[j])
            and not (self.partners.get(i) == j and _span(arrays[i]) == _span(arrays[j]))
            for i in range(self.inputs, len(arrays))
            for j in range(i)
        )

    def _take_arena(self, size: int) -> np.ndarray:
        try:
            spare = self.arenas.pop()
        except IndexError:
            return aligned_bytes(size)
        return spare if spare.size >= size else aligned_bytes(size)


def _span(array: np.ndarray) -> tuple[int, int]:
    return address(array), array.nbytes


def _suits(array: Any, shape: tuple[int, ...], dtype: np.dtype, written: bool) -> bool:
    if type(array) is not np.ndarray or (array.shape, array.dtype) != (shape, dtype):
        return False
    return array.flags.c_contiguous and array.flags.aligned and (array.flags.writeable or not written)
