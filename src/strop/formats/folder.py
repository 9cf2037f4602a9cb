"""The files beside a model that hold its weights."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

from strop.errors import ModelError


class Folder:
    """Each file is read once and kept, so a model has the same weights whenever, and wherever, it is parsed again.

    Names are relative to `path`, which is `None` for a model that was given as bytes. Once links are followed, a file
    must lie inside `path` or one of `others`.
    """

    def __init__(self, path: Path | None = None, *others: Path) -> None:
        self.roots = [Path(os.path.realpath(each)) for each in (path, *others) if each is not None]
        self.places: dict[str, str] = {}  # by name, where its links led
        self.files: dict[str, bytes] = {}

    @staticmethod
    def beside(model: Path) -> Folder:
        """In Hugging Face's cache, a model and its data are links into one other folder."""
        return Folder(model.parent, Path(os.path.realpath(model)).parent)

    def read(self, name: str, offset: int, length: int) -> memoryview:
        if name not in self.places:
            self.places[name] = self._open(name)
        data = self.files[self.places[name]]
        if not 0 <= offset <= offset + length <= len(data):
            raise ModelError(f"{length} bytes at offset {offset} do not lie in {name!r}")
        return memoryview(data)[offset : offset + length]

    def metadata(self) -> dict[str, Any]:
        """What has been read, which the code cache adds to its key."""
        digests = {place: hashlib.sha256(data).hexdigest() for place, data in self.files.items()}
        return {"files": list(self.files), "files_digest": "".join(digests[place] for place in self.places.values())}

    def _open(self, name: str) -> str:
        if not self.roots:
            raise ModelError(f"its data is in the file {name!r}; load the model by its path, not from bytes")
        try:
            path = Path(os.path.realpath(self.roots[0] / name))
            if not any(path.is_relative_to(root) for root in self.roots):
                raise ModelError(f"its data file {name!r} lies outside the model's folder")
            if not path.is_file():
                raise ModelError(f"its data file {name!r} is missing from {self.roots[0]}")
            if str(path) not in self.files:
                self.files[str(path)] = path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read its data from {name!r}: {error}") from error
        return str(path)
