"""Where a model comes from. A file is parsed only when the cache lacks something."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from strop.errors import InputError, ModelError
from strop.ir import Graph


@dataclass
class Source:
    """A graph, or the bytes of a file."""

    content: Graph | bytes
    path: Path | None = None

    @staticmethod
    def open(model: Any) -> Source:
        if isinstance(model, Graph | bytes):
            return Source(model)
        if isinstance(model, bytearray | memoryview):
            return Source(bytes(model))
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"a model is a path, the bytes of a file or a Graph, not a {type(model).__name__}")
        try:
            return Source(Path(model).read_bytes(), Path(model))
        except (OSError, ValueError) as error:
            raise ModelError(f"{model}: {getattr(error, 'strerror', None) or error}") from None

    def __post_init__(self) -> None:
        self.folder = self.path.parent.resolve() if self.path else None

    @cached_property
    def digest(self) -> str | None:
        return hashlib.sha256(self.content).hexdigest() if isinstance(self.content, bytes) else None

    def read(self, any_operators: bool = False) -> Graph:
        """`any_operators` lets through those that strop does not know, for a custom device to take."""
        if isinstance(self.content, Graph):
            return self.content
        from strop import formats

        return formats.read(self.content, self.folder, any_operators)

    def named(self, action: Callable[[], Any]) -> Any:
        """Do `action`, with the file's name in any `ModelError`."""
        try:
            return action()
        except ModelError as error:
            if self.path is None or str(error).startswith(f"{self.path}: "):
                raise
            raise ModelError(f"{self.path}: {error}") from error.__cause__
