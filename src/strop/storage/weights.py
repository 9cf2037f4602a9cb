"""A program's weights in this process. Large tensors lie apart, in packs, and all programs share equal ones.

The block that the code is given holds the small constants, and the address of each large one.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.storage import blobs
from strop.storage.memory import ALIGNMENT, aligned_bytes, release_pages

PIECE = 32 << 20  # bytes that are put in order at a time


@dataclass(eq=False)
class Pack:
    """Tensors side by side. A cache entry has a small pack in it, and names a large one."""

    blob: blobs.Blob

    def __reduce__(self) -> tuple[Any, ...]:
        if self.blob.data.size < blobs.MAPPED:
            return _pack, (self.blob.digest, self.blob.data)
        blobs.keep(self.blob)
        return _pack, (self.blob.digest, self.blob.data.size)


@dataclass(eq=False)
class Tensor:
    digest: str
    pack: Pack
    offset: int


_packs: weakref.WeakValueDictionary[str, Pack] = weakref.WeakValueDictionary()
_tensors: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


class Weights(np.ndarray):
    """The block, which keeps alive the tensors that it points to."""

    tensors: dict[int, Tensor]  # by the place of their address

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _linked, (self.view(np.ndarray), self.tensors)

    @property
    def packs(self) -> set[Pack]:
        return {tensor.pack for tensor in self.tensors.values()}


def shared_weights(block: np.ndarray, apart: Mapping[int, np.ndarray], on_disk: bool) -> np.ndarray:
    """`apart` has the large tensors, by the place in `block` that is to hold their address."""
    if not apart:
        return block
    digests: dict[int, str] = {}
    found: dict[str, Tensor] = {}
    offsets: dict[str, int] = {}

    def fill(write: Callable[[Any], object]) -> str:
        offsets.clear()
        end = 0
        for place, array in apart.items():
            array = np.ascontiguousarray(array) if array.nbytes <= PIECE else array
            digest = digests[place] = _digest(array)
            if tensor := _tensors.get(digest):
                found[digest] = tensor
            elif digest not in offsets:
                offsets[digest], end = end, end + array.nbytes + -array.nbytes % ALIGNMENT
                for piece in _pieces(array):
                    write(piece)
                write(bytes(-array.nbytes % ALIGNMENT))
        return hashlib.sha256(f"pack {list(offsets)}".encode()).hexdigest()

    most = sum(array.nbytes + ALIGNMENT for array in apart.values())
    pack = Pack(blobs.make(fill, most) if on_disk else blobs.in_memory(fill, most))
    _packs[pack.blob.digest] = pack
    found |= {digest: Tensor(digest, pack, offset) for digest, offset in offsets.items()}
    return _linked(block, {place: found[digest] for place, digest in digests.items()})


def _linked(block: np.ndarray, tensors: Mapping[int, Tensor]) -> Weights:
    weights = aligned_bytes(block.size).view(Weights)
    weights[:] = block
    weights.tensors = {place: _tensors.setdefault(tensor.digest, tensor) for place, tensor in tensors.items()}
    for place, tensor in weights.tensors.items():
        np.ndarray((), np.uintp, weights, place)[...] = tensor.pack.blob.data.ctypes.data + tensor.offset
    return weights


def _pack(digest: str, data: np.ndarray | int) -> Pack:
    """`data` is its bytes, or their number if they lie in a file."""
    if (pack := _packs.get(digest)) is None:
        pack = _packs[digest] = Pack(blobs.find(digest, data) if isinstance(data, int) else blobs.Blob(digest, data))
    return pack


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(array):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(array: np.ndarray) -> Iterator[memoryview]:
    """Its bytes in order, with no copy of the whole."""
    if array.nbytes <= PIECE:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        release_pages()
    elif (rows := PIECE // array[0].nbytes) == 0:
        for row in array:
            yield from _pieces(row)
    else:
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows])
