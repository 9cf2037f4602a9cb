"""Modules that take the place of another runtime's in this process, and the way back to the original ones."""

from __future__ import annotations

import importlib
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from strop.runtime.options import Options
from strop.settings import Settings

OWN = ("__name__", "__package__", "__loader__", "__path__", "__cached__")  # what a module must not take from another


class StandIn:
    """Our modules for one package. Submodules that we do not replace are still the installed package's own."""

    def __init__(self, package: str, version: str) -> None:
        self.package, self.version = package, version
        self.fallback = False  # whether the original runs what strop cannot
        self._folder: Path | None = None
        self._ours: dict[str, ModuleType] = {}
        self._theirs: dict[str, ModuleType] = {}  # the original modules that ours have displaced
        self._release: Any = None
        self._lock = threading.RLock()

    @property
    def has_original(self) -> bool:
        """Whether we stand in for a package that is installed."""
        return bool(self._ours and self._folder)

    def install(self, modules: Mapping[str, Mapping[str, Any]], fallback: bool) -> None:
        """Make `import package.name` give the names in `modules[name]`, where "" is the package itself."""
        from importlib import metadata  # slow to import

        from strop.compat.release import Release

        with self._lock:
            if not self._ours:
                spec = PathFinder.find_spec(self.package)
                self._folder = Path(spec.origin).parent if spec and spec.origin else None
                self._ours = {self._full(name): self._module(name, modules) for name in modules}
                self._bring_in_ours()
                if not any(metadata.distributions(name=self.package)):
                    self._release = Release(self.package, self.version)
                    sys.meta_path.append(self._release)
            self.fallback = fallback and self.has_original

    def uninstall(self) -> None:
        """Make later imports give the original package again."""
        with self._lock:
            if self.has_original:  # tools that were imported meanwhile need their parents
                with suppress(ImportError):
                    self.original()
            self._bring_in_theirs()
            self._ours, self.fallback = {}, False
            if self._release in sys.meta_path:
                sys.meta_path.remove(self._release)

    def original(self, name: str = "") -> ModuleType:
        """A module of the installed package, which is imported only now, with its own modules in place of ours."""
        with self._lock:
            if self._full(name) in self._theirs and self._ours:
                return self._theirs[self._full(name)]
            self._bring_in_theirs()
            try:
                return importlib.import_module(self._full(name))
            finally:
                self._bring_in_ours()

    def _full(self, name: str) -> str:
        return f"{self.package}.{name}" if name else self.package

    def _module(self, name: str, modules: Mapping[str, Mapping[str, Any]]) -> ModuleType:
        module, spec = ModuleType(self._full(name)), ModuleSpec(self._full(name), None)
        names = {"__getattr__": partial(self._absent, name)} | dict(modules[name])
        vars(module).update({key: value for key, value in names.items() if key not in OWN})
        vars(module).update(__spec__=spec, __version__=self.version, __file__=__file__)
        if not name or any(other.startswith(f"{name}.") for other in modules):
            module.__path__ = spec.submodule_search_locations = [str(self._folder / name)] if self._folder else []
            if self._folder:
                module.__file__ = str(self._folder / name / "__init__.py")
        return module

    def _absent(self, module: str, name: str) -> Any:
        """A name that strop lacks is the original's, if we may fall back on that."""
        is_submodule = not module and self._folder and PathFinder.find_spec(name, [str(self._folder)])
        if self.fallback and not name.startswith("__") and not is_submodule:
            with suppress(ImportError):
                return getattr(self.original(module), name)
        raise AttributeError(f"strop's stand-in for {self._full(module)} has no {name!r}")

    def _bring_in_ours(self) -> None:
        self._theirs |= {name: sys.modules[name] for name in self._ours if sys.modules.get(name)}
        sys.modules.update(self._ours)
        self._link_submodules()

    def _bring_in_theirs(self) -> None:
        for name in self._ours:
            if name in self._theirs:
                sys.modules[name] = self._theirs.pop(name)
            else:
                sys.modules.pop(name, None)
        self._link_submodules()

    def _link_submodules(self) -> None:
        """Make each module an attribute of its parent, as an import would have."""
        for name, module in list(sys.modules.items()):
            parent, _, child = name.rpartition(".")
            if parent.partition(".")[0] == self.package and sys.modules.get(parent) and module is not None:
                vars(sys.modules[parent])[child] = module


def load_defaults(precision: int, cache: bool | None) -> dict[str, Any]:
    """The options of `strop.load` that `install` was given, checked now rather than at the first model."""
    options = Options(1, "fast", "host", "native", settings=Settings(precision), cache=cache)
    return {"precision": options.settings.precision, "cache": options.cache}


def warn_of_fallback(runtime: str, cause: Exception) -> None:
    """Warn that the original runtime takes a model, at the first caller outside the drop-ins."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("strop.compat"):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"strop cannot run this model, so {runtime} runs it: {cause}", RuntimeWarning, stacklevel=level)
