"""The models behind one session: the whole file, and rewrites for some of its outputs or for fed initializers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strop import limits
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from strop.compat.onnxruntime.description import BOXED, describe
from strop.compat.onnxruntime.options import DEFAULTS, ENTRIES, SessionOptions
from strop.compat.rewrites import Overridden, Replaced, Selected
from strop.errors import InputError, ModelError
from strop.runtime.bounded import BoundedTable
from strop.runtime.model import Model, load
from strop.runtime.source import Source
from strop.storage.external import Folder

Out = Sequence[np.ndarray | None] | None


def load_options(options: SessionOptions) -> dict[str, Any]:
    """The options of `strop.load` that a session's options ask for."""
    chosen = dict(DEFAULTS)
    for key, (option, meanings) in ENTRIES.items():
        if (given := options._entries.get(key)) is not None:
            if given not in meanings:
                raise errors.InvalidArgument(f"{key} must be one of {', '.join(map(repr, meanings))}, not {given!r}")
            chosen[option] = meanings[given]
    return chosen | {"threads": options.intra_op_num_threads or None}


class Network:
    """A session's model on strop. `file` is a path or a model's bytes, and `settings` are options of `strop.load`."""

    def __init__(self, file: str | bytes, options: SessionOptions, settings: Mapping[str, Any]) -> None:
        self._load: Callable[[Source], Model] = lambda source: load(source, **settings)
        try:
            self._source = Source.open(file)
            if folder := options._entries.get("session.model_external_initializers_file_folder_path"):
                self._source.folder = Folder(Path(folder))
            if options._initializers:
                self._source = self._source.rewritten(Replaced(options._initializers))
            self.model: Model = self._load(self._source)
        except ModelError as error:
            raise (errors.InvalidGraph if _is_onnx(file) else errors.InvalidProtobuf)(str(error)) from error
        if self.model.metadata.get("format") != "onnx":
            raise errors.InvalidProtobuf("this is not an ONNX model; strop.load runs it")
        self.description = describe(self.model, options._dimensions)
        self.feeds, self.names = ([spec.name for spec in specs] for specs in (self.model.inputs, self.model.outputs))
        self._rewrites: BoundedTable[Any, tuple[Model, list[int]]] = BoundedTable()
        self._boxed = {each.name for each in self.description.outputs if each.type.startswith(BOXED)}
        self._optional = {each.name for each in self.description.inputs if each.type.startswith("optional")}

    def file(self) -> str | bytes:
        """The model for another runtime: as it was loaded, unless it has external data to be found by its path."""
        source = self._source
        return source.path if source.path and self.model.metadata["files"] else source.file_bytes()

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], out: Out = None) -> list[Any]:
        """The outputs `names`, or all. `out` has the memory for each of `names`, or `None`."""
        try:
            arrays = [feed[name] for name in self.feeds]  # positional inputs take the model's shortest way in
        except KeyError:
            if missing := [name for name in self.feeds if name not in feed and name not in self._optional]:
                raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)})") from None
            return self.run(names, dict.fromkeys(self._optional) | dict(feed), out)
        try:
            if len(feed) == len(arrays) and (not names or names == self.names):
                results = self.model.run(*arrays) if out is None else self.model.run(*arrays, out=out)
            else:
                results = self._run_rewritten(tuple(names or self.names), feed, arrays, out)
        except InputError as error:
            raise errors.InvalidArgument(str(error)) from error
        if self._boxed:
            for i, name in enumerate(names or self.names):
                if name in self._boxed:
                    results[i] = results[i].tolist()
        return results

    def _run_rewritten(self, names: tuple[str, ...], feed: Mapping[str, Any], arrays: list[Any], out: Out) -> list[Any]:
        extra = tuple(sorted(name for name in feed.keys() - self.feeds if feed[name] is not None))
        model, places = self._rewrites.get((names, extra)) or self._add_rewrite(names, extra)
        ordered: Any = None
        if out is not None:
            ordered = [None] * len(model.outputs)
            for place, array in zip(places, out):
                ordered[place] = array
        results = model.run(*arrays, *[feed[name] for name in extra], out=ordered)
        return [results[place] for place in places]

    def _add_rewrite(self, names: tuple[str, ...], extra: tuple[str, ...]) -> tuple[Model, list[int]]:
        """The model, and where each of `names` is among its outputs."""
        overridable = {each["name"] for each in self.model.metadata["overridable"]}
        if unknown := set(extra) - overridable:
            raise InputError(f"Invalid input name: {min(unknown)!r}; the inputs are {self.feeds}")
        if unknown := set(names) - set(self.names):
            raise InputError(f"Invalid output name: {min(unknown)!r}; the outputs are {self.names}")
        kept = [i for i, name in enumerate(self.names) if name in names]
        source = self._source
        if extra:
            source = source.rewritten(Overridden(extra))
        if len(kept) < len(self.names):
            source = source.rewritten(Selected(tuple(kept)))
        model = self.model if source is self._source else self._load(source)
        rewrite = model, [kept.index(self.names.index(name)) for name in names]
        self._rewrites.put((names, extra), rewrite, limits.max_specializations)
        return rewrite


def _is_onnx(file: str | bytes) -> bool:
    from strop.formats.onnx.protobuf import parse

    try:
        return (
            parse(memoryview(file if isinstance(file, bytes) else Path(file).read_bytes()), "Model").graph is not None
        )
    except (ModelError, OSError):
        return False
