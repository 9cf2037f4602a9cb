"""The files beside a model that hold its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from strop.errors import ModelError
from strop.storage import blobs, originals


class Folder:
    """The files that a model refers to by name.

    Each file is read once and kept, so a model has the same weights whenever, and wherever, it is parsed again.

    Names are relative to `path`, which is `None` for a model that was given as bytes. Once links are followed, a file
    must lie inside `path` or one of `others`. Large files are `copied`, or else held open: see `originals`.
    """

    def __init__(self, path: Path | None = None, *others: Path, copied: bool = True) -> None:
        self.roots = [Path(os.path.realpath(each)) for each in (path, *others) if each is not None]
        self.copied = copied
        self.places: dict[str, str] = {}  # by name, where its links led
        self.files: dict[str, blobs.Blob] = {}

    @staticmethod
    def beside(model: Path, copied: bool = True) -> Folder:
        """The folder of this model. In Hugging Face's cache, a model and its data are links into one other folder."""
        return Folder(model.parent, Path(os.path.realpath(model)).parent, copied=copied)

    @staticmethod
    def holding(files: Mapping[str, bytes]) -> Folder:
        """A folder that lies nowhere. Names that share one `bytes` object share one file."""
        folder, first_names = Folder(), dict[int, str]()
        for name, data in files.items():
            place = folder.places[name] = first_names.setdefault(id(data), name)
            if place == name:
                folder.files[place] = blobs.from_bytes(data)
        return folder

    def read(self, name: str, offset: int, length: int) -> memoryview:
        data = self.file(name).data
        if not 0 <= offset <= offset + length <= len(data):
            raise ModelError(f"{length} bytes at offset {offset} do not lie in {name!r}")
        return data[offset : offset + length].data

    def file(self, name: str) -> blobs.Blob:
        if name not in self.places:
            self.places[name] = self._open(name)
        return self.files[self.places[name]]

    def path_of(self, name: str) -> AbstractContextManager[str]:
        """A block that gets a path with the file's bytes as they were loaded."""
        return originals.path_of(self.file(name))

    def metadata(self) -> dict[str, Any]:
        return {"files": list(self.files)}

    def _open(self, name: str) -> str:
        if not self.roots:
            raise ModelError(f"its data is in the file {name!r}; load the model by its path, not from bytes")
        if Path(name).drive:  # Windows would log on to another machine just to resolve a name on it
            raise ModelError(f"its data file {name!r} lies outside the model's folder")
        try:
            path = Path(os.path.realpath(self.roots[0] / name))
            if not any(path.is_relative_to(root) for root in self.roots):
                raise ModelError(f"its data file {name!r} lies outside the model's folder")
            if not path.is_file():
                raise ModelError(f"its data file {name!r} is missing from {self.roots[0]}")
            if str(path) not in self.files:
                self.files[str(path)] = originals.read(path, self.copied)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read its data from {name!r}: {error}") from error
        return str(path)
