"""Where a model comes from. A file is parsed only when the cache lacks something."""

from __future__ import annotations

import hashlib
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.errors import InputError, ModelError
from strop.ir import Graph

# By prefix, the packages that define operators. A graph that was unpickled has imported none of them.
HOMES = {
    "ops": "ops",
    "tflite": "formats.tflite",
    "circle": "formats.tflite",
    "onnx": "formats.onnx",
    "tosa": "formats.tosa",
}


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
        self.digest = hashlib.sha256(self.content).hexdigest() if isinstance(self.content, bytes) else None

    def read(self, any_operators: bool = False) -> Graph:
        """`any_operators` lets through those that strop does not know, for a custom device to take."""
        from strop import formats

        if isinstance(self.content, bytes):
            return formats.read(self.content, self.folder, any_operators)
        for prefix in {node.op.partition(".")[0] for node in self.content.walk()} & HOMES.keys():
            importlib.import_module(f"strop.{HOMES[prefix]}")
        return formats.checked(self.content, any_operators)

    def named(self, action: Callable[[], Any]) -> Any:
        """Do `action`, with the file's name in any `ModelError`."""
        prefix = f"{self.path}: " if self.path else ""
        try:
            return action()
        except MemoryError as error:
            raise ModelError(f"{prefix}out of memory while compiling: {error}") from None
        except RecursionError as error:
            raise ModelError(f"{prefix}the model nests too deeply for Python's recursion limit") from error
        except ModelError as error:
            if str(error).startswith(prefix):
                raise
            raise ModelError(f"{prefix}{error}") from error.__cause__
