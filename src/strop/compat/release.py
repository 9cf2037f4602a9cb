"""A release of a runtime that is not installed, for libraries that look one up before they import it."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any


class Release(metadata.Distribution):
    """The metadata of a runtime that is not installed. It is both the finder and what that finds."""

    def __init__(self, package: str, version: str) -> None:
        self.package, self.text = package, f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"

    def find_spec(self, *arguments: Any) -> None:
        return None

    def find_distributions(self, context: Any) -> Iterator[metadata.Distribution]:
        if (context.name or self.package).lower().replace("-", "_") == self.package:
            yield self

    def read_text(self, filename: str) -> str | None:
        return {"METADATA": self.text, "top_level.txt": self.package}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(path)
