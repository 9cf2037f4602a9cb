"""Where a model comes from. A file is parsed only when the cache lacks something."""

from __future__ import annotations

import copy
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strop.errors import ModelError
from strop.ir import Graph
from strop.storage import blobs
from strop.storage.external import Folder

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
    """A graph, or the bytes of a file and of those that hold its weights."""

    content: Graph | blobs.Blob
    path: Path | None = None
    folder: Folder = field(default_factory=Folder)
    rewrites: tuple[Callable[[Graph], Graph], ...] = ()

    @staticmethod
    def open(model: Any) -> Source:
        if isinstance(model, Source):
            return model
        if isinstance(model, Graph):
            return Source(model)
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(blobs.from_bytes(model))
        if not isinstance(model, str | os.PathLike):
            from strop.formats.objects import onnx_bytes

            return Source.open(onnx_bytes(model))
        if os.path.isdir(model):
            raise ModelError(
                f"{model}: this is a folder; give a model file, or use `strop generate` for a language model"
            )
        try:
            return Source(blobs.from_file(Path(model)), Path(model), Folder.beside(Path(model)))
        except (OSError, ValueError) as error:
            raise ModelError(f"{model}: {getattr(error, 'strerror', None) or error}") from None

    @property
    def digest(self) -> str | None:
        return self.content.digest if isinstance(self.content, blobs.Blob) else None

    @property
    def nbytes(self) -> int:
        """Of the files that have been read."""
        parts = self.content, *self.folder.files.values()
        return sum(each.data.size for each in parts if isinstance(each, blobs.Blob))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(state["folder"], Folder):  # version 0.1 pickled the folder's path, and plain bytes
            self.folder, self.content = Folder(state["folder"]), Source.open(state["content"]).content

    def rewritten(self, rewrite: Callable[[Graph], Graph]) -> Source:
        """This file, with a change to its graph as read. The cache knows `rewrite` by its `repr`."""
        other = copy.copy(self)
        other.rewrites = (*self.rewrites, rewrite)
        return other

    def read(self, any_operators: bool = False) -> Graph:
        """`any_operators` lets through those that strop does not know, for a custom device to take."""
        from strop import formats

        if isinstance(self.content, blobs.Blob):
            graph = formats.read(self.content.data.data, self.folder, any_operators)
            for rewrite in self.rewrites:
                graph = rewrite(graph)
            return graph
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
