"""The files beside a model that hold its weights."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

from strop.errors import ModelError


class Folder:
    """Nothing outside it can be read. `path` is `None` for a model that was given as bytes."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.files: dict[str, memoryview] = {}
        self.digest = hashlib.sha256()

    def read(self, name: str, offset: int, length: int) -> memoryview:
        if self.path is None:
            raise ModelError(f"its data is in the file {name!r}; load the model by its path, not from bytes")
        try:
            path = Path(os.path.realpath(self.path / name))
            if not path.is_relative_to(os.path.realpath(self.path)):
                raise ModelError(f"its data file {name!r} lies outside the model's folder")
            if not path.is_file():
                raise ModelError(f"its data file {name!r} is missing from {self.path}")
            if str(path) not in self.files:
                self.files[str(path)] = memoryview(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read its data from {name!r}: {error}") from error
        if not 0 <= offset <= offset + length <= len(self.files[str(path)]):
            raise ModelError(f"{length} bytes at offset {offset} do not lie in {name!r}")
        self.digest.update(data := self.files[str(path)][offset : offset + length])
        return data

    def metadata(self) -> dict[str, Any]:
        """What has been read, which the code cache adds to its key."""
        return {"files": list(self.files), "files_digest": self.digest.hexdigest()}
