"""A program's weights in this process. Large tensors lie in packs, which programs share.

The block that the code is given holds the small constants, and the address of each large one.

A pack holds tensors of one model only, and is kept or stored whole. So a model's plans share their packs freely, but a
model takes another's pack only if it needs all of it, or nearly all where the rest can do no harm.
"""

from __future__ import annotations

import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strop.storage import blobs, cache
from strop.storage.memory import ALIGNMENT, aligned_bytes, release_pages

PIECE = 32 << 20  # bytes that are put in order at a time
NEARLY_ALL = 0.75

Spans = dict[str, tuple[int, int]]  # by a tensor's digest, its offset and size


@dataclass(eq=False)
class Pack:
    """Tensors side by side. A cache entry has a small pack in it, and names a large one."""

    blob: blobs.Blob
    spans: Spans
    owners: set[str] = field(default_factory=set)  # the models that have every one of its tensors
    mingles: bool = False  # as in `cache.Scope`, for any of them

    def __reduce__(self) -> tuple[Any, ...]:
        data, is_own = self.blob.data, cache.scope().model in self.owners
        if data.size < blobs.MAPPED:
            return _stored_pack, (self.blob.digest, data, self.spans, is_own)
        blobs.keep(self.blob)
        return _stored_pack, (self.blob.digest, data.size, self.spans, is_own)

    def adopt(self, scope: cache.Scope) -> None:
        """Note that the scope's model has every tensor."""
        if scope.model:
            self.owners.add(scope.model)
        self.mingles |= scope.mingles


_packs: weakref.WeakValueDictionary[str, Pack] = weakref.WeakValueDictionary()


class Weights(np.ndarray):
    """The block, which keeps alive the packs that it points into."""

    tensors: dict[int, tuple[Pack, int]]  # by the place of a tensor's address, its pack and its offset there

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        block = np.array(self)
        for place in self.tensors:
            np.ndarray((), np.uintp, block, place)[...] = 0  # an address tells of this process
        return _linked, (block, self.tensors)

    @property
    def packs(self) -> set[Pack]:
        return {pack for pack, _ in self.tensors.values()}


def shared_weights(block: np.ndarray, external_weights: Mapping[int, np.ndarray]) -> np.ndarray:
    """The block, linked to its large tensors in packs.

    `external_weights` has the large tensors, by the place in `block` that is to hold their address.
    """
    if not external_weights:
        return block
    scope, digests = cache.scope(), dict[int, str]()
    homes = {digest: pack for pack in _packs_to_share(external_weights, digests, scope) for digest in pack.spans}
    spans: Spans = {}

    def fill(write: Callable[[Any], object]) -> str:
        spans.clear()
        end = 0
        for place, array in external_weights.items():
            if digests.get(place) in homes:
                continue
            array = np.ascontiguousarray(array) if array.nbytes <= PIECE else array
            digest = digests[place] = digests.get(place) or _digest(array)
            if digest not in homes and digest not in spans:
                padding = -array.nbytes % ALIGNMENT
                spans[digest], end = (end, array.nbytes), end + array.nbytes + padding
                for piece in _pieces(array):
                    write(piece)
                write(bytes(padding))
        return hashlib.sha256(f"pack {list(spans)}".encode()).hexdigest()

    blob = blobs.make(fill, sum(array.nbytes + ALIGNMENT for array in external_weights.values()))
    own = _packs.setdefault(blob.digest, Pack(blob, spans))
    own.adopt(scope)
    homes |= dict.fromkeys(spans, own)
    return _linked(block, {place: (homes[each], homes[each].spans[each][0]) for place, each in digests.items()})


def _packs_to_share(tensors: Mapping[int, np.ndarray], digests: dict[int, str], scope: cache.Scope) -> list[Pack]:
    """The packs in this process that the tensors may be taken from. Any digests that it needs go into `digests`."""
    own, others = [], []
    sizes = Counter(array.nbytes for array in tensors.values())
    for pack in list(_packs.values()):
        theirs = Counter(size for _, size in pack.spans.values())
        if scope.model in pack.owners:
            own.append(pack)
        elif theirs and sum((theirs & sizes).elements()) >= NEARLY_ALL * sum(theirs.elements()):  # spares the hashing
            others.append(pack)
    if not others:
        return own
    digests.update({place: _digest(array) for place, array in tensors.items()})
    wanted, taken = set(digests.values()), []
    for pack in others:
        needed = sum(size for digest, (_, size) in pack.spans.items() if digest in wanted)
        may_keep_the_rest = not scope.weights or (scope.mingles and pack.mingles)
        if pack.spans.keys() <= wanted:
            pack.adopt(scope)
            own.append(pack)
        elif may_keep_the_rest and needed >= NEARLY_ALL * pack.blob.data.size:
            taken.append(pack)
    return taken + own


def _linked(block: np.ndarray, tensors: dict[int, tuple[Pack, int]]) -> Weights:
    weights = aligned_bytes(block.size).view(Weights)
    weights[:], weights.tensors = block, tensors
    for place, (pack, offset) in tensors.items():
        np.ndarray((), np.uintp, weights, place)[...] = pack.blob.data.ctypes.data + offset
    return weights


def _stored_pack(digest: str, data: np.ndarray | int, spans: Spans, is_own: bool) -> Pack:
    """The pack that a cache entry names. `data` is its bytes, or their number if they lie in a file."""
    if (pack := _packs.get(digest)) is None:
        blob = blobs.find(digest, data) if isinstance(data, int) else blobs.Blob(digest, data)
        pack = _packs[digest] = Pack(blob, spans)
    if is_own:
        pack.adopt(cache.scope())
    return pack


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(array):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(array: np.ndarray) -> Iterator[memoryview]:
    """An array's bytes in order, with no copy of the whole."""
    if array.nbytes <= PIECE:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        release_pages()
    elif (rows := PIECE // array[0].nbytes) == 0:
        for row in array:
            yield from _pieces(row)
    else:
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows])
