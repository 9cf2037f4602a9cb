"""Object code that earlier compilations made, of any model, found by the names of its functions.

Those names are digests of the IR. Each compilation stores its new objects as one entry of the cache, and notes them in
the target's index. Writers that race may lose each other's notes, which only costs compiling those functions again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from strop.storage import cache

if TYPE_CHECKING:
    from strop.simd.target import Target

MOST_NAMES = 8192  # in an index, of which a large model has some hundreds


class CodeCache:
    def __init__(self, target: Target, attributes: str) -> None:
        """`attributes` are those that every function is compiled with."""
        self._key = "code", target.triple, target.cpu, target.features, attributes
        self._index = self._read_index()
        self._entries: dict[str, list[bytes] | None] = {}

    def find(self, name: str) -> bytes | None:
        """An object that holds what has this name, perhaps among other functions."""
        if name not in self._index:
            return None
        entry, position = self._index[name]
        if entry not in self._entries:
            self._entries[entry] = cache.find((self._key, entry))
        objects = self._entries[entry]
        return objects[position] if objects else None

    def store(self, objects: Mapping[tuple[str, ...], bytes]) -> None:
        """Each object goes by the names that it is to be found under."""
        entry = hashlib.sha256(repr(list(objects)).encode()).hexdigest()[:32]
        cache.store((self._key, entry), list(objects.values()))
        added = {name: (entry, position) for position, names in enumerate(objects) for name in names}
        older = [item for item in self._read_index().items() if item[0] not in added]
        cache.store(self._key, dict([*older, *added.items()][-MOST_NAMES:]))

    def _read_index(self) -> dict[str, tuple[str, int]]:
        return cache.find(self._key) or {}
