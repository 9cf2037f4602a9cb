"""Where a model comes from. A file is parsed only when the cache lacks something."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from strop import homes
from strop.errors import ModelError
from strop.ir import Graph
from strop.storage import blobs, originals
from strop.storage.external import Folder

# Readers and rewrites are dataclasses listed in `homes.STORED`, and the cache knows each by its `repr`. A rewrite that
# puts arrays of its own into the graph says so with a true `brings_weights`.
Reader = Callable[[Folder], Graph]
Rewrite = Callable[[Graph], Graph]


class File:
    """A model's main file. It is fetched at its first use, in a load, when it is known what the cache may keep."""

    def __init__(self, fetch: Callable[[], blobs.Blob]) -> None:
        self._content: blobs.Blob | Callable[[], blobs.Blob] = fetch

    @property
    def blob(self) -> blobs.Blob:
        if not isinstance(self._content, blobs.Blob):
            try:
                self._content = self._content()
            except OSError as error:
                raise ModelError(error.strerror or str(error)) from None
        return self._content


@dataclass
class Source:
    """A graph; or a file and those that hold its weights; or a reader and the files called `names`."""

    content: Graph | File | Reader
    label: str = ""  # how messages name it
    path: str | None = None  # absolute, if the user gave the model as a path
    folder: Folder = field(default_factory=Folder)
    rewrites: tuple[Rewrite, ...] = ()
    names: tuple[str, ...] = ()
    graph_digest: str | None = None  # of a graph, if the cache is to know it

    @staticmethod
    def open(model: Any, copied: bool = True) -> Source:
        """Large files that are not `copied` are held open: see `storage.originals`."""
        if isinstance(model, Source):
            return model
        if isinstance(model, Graph):
            return Source(model)
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(File(partial(blobs.from_bytes, _immutable(model))))
        if not isinstance(model, str | os.PathLike):
            from strop.formats.objects import content_of

            return Source.open(content_of(model))
        if os.path.isdir(model):
            raise ModelError(
                f"{model}: this is a folder; give a model file, or use `strop generate` for a language model"
            )
        try:
            path = Path(model).absolute()
            if originals.is_large(path.stat()):
                file = File(partial(originals.read, path, copied))
            else:
                file = File(partial(blobs.from_bytes, path.read_bytes()))
            return Source(file, str(Path(model)), str(path), Folder.beside(path, copied))
        except (OSError, ValueError) as error:
            raise ModelError(f"{model}: {getattr(error, 'strerror', None) or error}") from None

    @staticmethod
    def of_files(reader: Reader, folder: Path, names: Iterable[str]) -> Source:
        """The graph that `reader` makes of these files in `folder`, which are held open and not copied."""
        names = tuple(names)
        files = Folder(folder, Path(os.path.realpath(folder / names[0])).parent, copied=False)
        shown = folder / names[0] if len(names) == 1 else folder
        return Source(reader, str(shown), str(shown.absolute()), files, names=names)

    @property
    def name(self) -> str:
        return self.label or "a model"

    @property
    def is_path(self) -> bool:
        """Whether all of its weights lie in files that the user named."""
        return self.path is not None and not self._weight_rewrites()

    @property
    def recipe(self) -> Any:
        """All that decides the graph, but for the contents of `folder`. A graph as given has only its digest."""
        if isinstance(self.content, Graph):
            return self.graph_digest
        start = self.content.blob.digest if isinstance(self.content, File) else (self.content, self.names)
        return start, self.rewrites

    def blobs(self) -> list[blobs.Blob]:
        """Its files, as far as they have been read."""
        main = [self.content.blob] if isinstance(self.content, File) else []
        return main + [self.folder.file(name) for name in sorted(self.folder.places)]

    def weights_digest(self) -> str:
        """A name for all the weights that it has, however it is read. A graph with no digest gets a new one."""
        if isinstance(self.content, Graph):
            return (self.graph_digest or os.urandom(12).hex())[:24]
        parts = [blob.digest for blob in self.blobs()], self._weight_rewrites()
        return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:24]

    def digest_graph(self) -> str | None:
        """The digest that its graph has now, if it was given as one that the cache can know."""
        if not isinstance(self.content, Graph):
            return None
        from strop.runtime.graph_digest import graph_digest

        return graph_digest(self.content)

    def file_bytes(self) -> bytes:
        """The main file as it was loaded."""
        assert isinstance(self.content, File)
        self.content.blob.check()
        return self.content.blob.data.tobytes()

    def check_files(self) -> None:
        """Raise `ModelError` if a file that is held open has been overwritten."""
        for blob in self.blobs():
            self.named(blob.check)

    def rewritten(self, rewrite: Rewrite) -> Source:
        """This source, with a change to its graph as read."""
        other = copy.copy(self)
        other.rewrites = (*self.rewrites, rewrite)
        return other

    def read(self, any_operators: bool = False) -> Graph:
        """`any_operators` lets through those that strop does not know, for a custom device to take."""
        from strop import formats

        if isinstance(self.content, Graph):
            homes.import_operators(node.op for node in self.content.walk())
            return formats.checked(self.content, any_operators)
        for name in self.names:
            self.folder.file(name)
        self.check_files()
        if isinstance(self.content, File):
            graph = formats.read(self.content.blob.data.data, self.folder, any_operators)
        else:
            graph = formats.checked(self.content(self.folder), any_operators)
        for rewrite in self.rewrites:
            graph = rewrite(graph)
        return graph

    def named(self, action: Callable[[], Any]) -> Any:
        """Do `action`, with the file's name in any `ModelError`."""
        prefix = f"{self.label}: " if self.label else ""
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

    def _weight_rewrites(self) -> list[Rewrite]:
        return [rewrite for rewrite in self.rewrites if getattr(rewrite, "brings_weights", False)]


def _immutable(data: bytes | bytearray | memoryview) -> bytes:
    """The data as `bytes`, which are copied only if they could still change."""
    if isinstance(data, memoryview) and isinstance(data.obj, bytes) and data.c_contiguous:
        return data.obj if data.nbytes == len(data.obj) else bytes(data)
    return bytes(data)
