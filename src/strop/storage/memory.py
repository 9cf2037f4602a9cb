"""Blocks of memory for generated code, and the constants of a compilation that are too many to keep in memory."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import numpy as np

ALIGNMENT = 64  # a cache line, and the widest vector
LARGE = 1 << 18  # bytes of a constant that is worth counting
RESIDENT = 192 << 20  # bytes of constants that any compilation may keep in memory before it uses files
SPILL_FILE = 256 << 20  # many constants share a file, since each mapping takes a descriptor
HUGE = 32 << 20  # bytes from which a call's block is kept for the next only while calls of that size recur
FORGETTING = 6  # each call takes one part in 2**6 off the largest recent size

_compile_only: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def aligned_bytes(size: int, zeroed: bool = False) -> np.ndarray:
    block = (np.zeros if zeroed else np.empty)(size + ALIGNMENT, np.uint8)
    start = -block.__array_interface__["data"][0] % ALIGNMENT
    return block[start : start + size]


class RecentSizes:
    """Decides whether a call's block is kept for the next, so that one unusually large call gives its memory back.

    A huge block is kept from the second call that needs about as much, until some 45 smaller calls have followed.
    """

    def __init__(self) -> None:
        self._peak = 0

    def keeps(self, held: int, needed: int) -> bool:
        """Whether to keep a block of `held` bytes after a call that needs `needed` of them."""
        if held < HUGE:
            return True
        earlier, self._peak = self._peak, max(needed, self._peak - (self._peak >> FORGETTING))
        return held <= 2 * earlier


def mapped(file: IO[bytes], compile_only: bool = False) -> np.ndarray:
    """The file's bytes, read-only. `release_pages` may drop those that are `compile_only`."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if compile_only:
        _compile_only.add(mapping)
    return np.frombuffer(mapping, np.uint8)


def release_pages() -> None:
    """Give back the pages that the compiler has read from files. Reading them again is harmless."""
    for mapping in list(_compile_only) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


class _Spill:
    """Moves constants to nameless files in `folder`, once `most` bytes of them are alive."""

    def __init__(self, folder: Path | None, most: int, files: contextlib.ExitStack) -> None:
        self.folder, self.most, self.files = folder, most, files
        self.resident = 0
        self.copies: dict[int, np.ndarray | None] = {}  # by the id of each array that owns memory
        self.room = np.empty(0, np.uint8)

    def settle(self, array: np.ndarray) -> np.ndarray:
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if owner.base is not None or owner.dtype == object:
            return array
        if id(owner) not in self.copies:
            self._admit(owner)
        if (copy := self.copies[id(owner)]) is None:
            return array
        return np.ndarray(array.shape, array.dtype, copy, array.ctypes.data - owner.ctypes.data, array.strides)

    def _admit(self, owner: np.ndarray) -> None:
        copy = None
        if self.resident + owner.nbytes > self.most:
            with contextlib.suppress(OSError):
                copy = self._write(owner.ravel("K").view(np.uint8))
        size = owner.nbytes if copy is None else 0
        self.copies[id(owner)], self.resident = copy, self.resident + size
        weakref.finalize(owner, self._forget, id(owner), size)

    def _forget(self, key: int, size: int) -> None:
        del self.copies[key]
        self.resident -= size

    def _write(self, data: np.ndarray) -> np.ndarray:
        if data.size > self.room.size:
            self.room = self.room[:0]
            self.file = self.files.enter_context(tempfile.TemporaryFile(buffering=0, dir=self.folder))  # noqa: SIM115
            self.size = self.file.truncate(max(data.size, SPILL_FILE))
            self.room = mapped(self.file, compile_only=True)
        # Written through the file, where a full disk is an error and not a fault.
        self.file.seek(self.size - self.room.size)
        done = 0
        while done < data.size:
            done += self.file.write(data[done:].data)
        copy, self.room = self.room[: data.size], self.room[data.size + -data.size % ALIGNMENT :]
        return copy


_spill: ContextVar[_Spill | None] = ContextVar("spill", default=None)


@contextlib.contextmanager
def spilling(folder: Path | None, most: int = 0) -> Iterator[None]:
    """Bound the memory of the constants that are made in this block."""
    with contextlib.ExitStack() as stack:
        spill = _Spill(folder, max(most, RESIDENT), stack)
        stack.callback(_spill.reset, _spill.set(spill))
        stack.callback(release_pages)
        stack.callback(setattr, spill, "room", spill.room)  # a constant that stays must not keep the last file
        yield


def settled(array: np.ndarray) -> np.ndarray:
    """A new constant: itself, or an equal array in a file."""
    if array.nbytes < LARGE or (spill := _spill.get()) is None:
        return array
    release_pages()
    return spill.settle(array)
