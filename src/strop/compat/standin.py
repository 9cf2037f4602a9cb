"""Modules that take the place of another runtime's in this process."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

OWN = ("__name__", "__package__", "__loader__", "__path__", "__cached__")  # what a module must not take from another


def installed_folder(package: str) -> Path | None:
    """Where the real package lies, whatever stands in for it."""
    spec = PathFinder.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def stand_in(package: str, modules: Mapping[str, Mapping[str, Any]], version: str) -> None:
    """Make `import package.name` give the names in `modules[name]`; "" is the package itself, and comes first.

    Any other submodule is still the installed package's own.
    """
    folder = installed_folder(package)
    for name, names in modules.items():
        full = f"{package}.{name}" if name else package
        module = ModuleType(full)
        vars(module).update({key: value for key, value in names.items() if key not in OWN})
        module.__spec__, module.__version__ = ModuleSpec(full, None), version  # type: ignore[attr-defined]
        if not name or any(other.startswith(f"{name}.") for other in modules):
            module.__path__ = module.__spec__.submodule_search_locations = [str(folder / name)] if folder else []
        module.__file__ = str(folder / name / "__init__.py") if folder and hasattr(module, "__path__") else __file__
        sys.modules[full] = module
    for full, module in list(sys.modules.items()):
        parent, _, child = full.rpartition(".")
        if parent.partition(".")[0] == package and parent in sys.modules and module is not None:
            vars(sys.modules[parent])[child] = module
    if not any(metadata.distributions(name=package)):
        sys.meta_path.append(_Release(package, version))


class _Release(metadata.Distribution):
    """Libraries ask `importlib.metadata` whether a runtime is installed. This is both the finder and what it finds."""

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
