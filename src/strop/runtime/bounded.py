"""The one kind of table in which the runtime keeps things that it could make again."""

from __future__ import annotations

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedTable(dict[K, V]):
    """A dict that forgets its oldest entries. Threads may share one with no lock, if they iterate only over a copy."""

    def put(self, key: K, value: V, most: int) -> None:
        """Add an entry, and keep `most` at most. The newest always stays."""
        self[key] = value
        while len(self) > most and len(self) > 1:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        with suppress(KeyError, RuntimeError, StopIteration):  # another thread has changed the table meanwhile
            del self[next(iter(self))]
