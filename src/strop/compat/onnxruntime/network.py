"""The models behind one session: the whole file, and variants for some of its outputs or for fed initializers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from strop import limits
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from strop.compat.onnxruntime.options import DEFAULT_ENTRIES, PRECISION, SessionOptions
from strop.compat.rewrites import Overridden, Replaced, Selected
from strop.errors import InputError, ModelError
from strop.runtime.compiled import latest
from strop.runtime.model import Model, load
from strop.runtime.source import Source
from strop.settings import PRECISIONS
from strop.storage.external import Folder

Out = Sequence[np.ndarray | None] | None


class Network:
    def __init__(self, file: str | bytes, options: SessionOptions) -> None:
        entries = DEFAULT_ENTRIES | options._entries
        if entries[PRECISION] not in map(str, PRECISIONS):
            raise errors.InvalidArgument(f"{PRECISION} must be '32', '16' or '8', not {entries[PRECISION]!r}")
        self._load = partial(load, threads=options.intra_op_num_threads or None, precision=int(entries[PRECISION]))
        try:
            self._source = Source.open(file)
            if folder := entries.get("session.model_external_initializers_file_folder_path"):
                self._source.folder = Folder(Path(folder))
            if options._initializers:
                self._source = self._source.rewritten(Replaced(options._initializers))
            self.model: Model = self._load(self._source)
        except ModelError as error:
            raise (errors.InvalidGraph if _is_onnx(file) else errors.InvalidProtobuf)(str(error)) from error
        if self.model.metadata.get("format") != "onnx":
            raise errors.InvalidProtobuf("this is not an ONNX model; strop.load runs it")
        self.feeds, self.names = ([spec.name for spec in specs] for specs in (self.model.inputs, self.model.outputs))
        self._variants: dict[Any, tuple[Model, list[int]]] = {}
        self._maps = {each["name"] for each in self.model.metadata["outputs"] if each["type"].startswith("seq(map")}

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], out: Out = None) -> list[Any]:
        """`out` has the memory for each of `names`, or `None`."""
        try:
            arrays = [feed[name] for name in self.feeds]  # positional inputs take the model's shortest way in
        except KeyError:
            missing = [name for name in self.feeds if name not in feed]
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)})") from None
        try:
            if len(feed) == len(arrays) and (not names or names == self.names):
                results = self.model.run(*arrays) if out is None else self.model.run(*arrays, out=out)
            else:
                results = self._run_variant(tuple(names or self.names), feed, arrays, out)
        except InputError as error:
            raise errors.InvalidArgument(str(error)) from error
        if self._maps:
            for i, name in enumerate(names or self.names):
                if name in self._maps:
                    results[i] = results[i].tolist()
        return results

    def _run_variant(self, names: tuple[str, ...], feed: Mapping[str, Any], arrays: list[Any], out: Out) -> list[Any]:
        extra = tuple(sorted(feed.keys() - self.feeds)) if len(feed) > len(arrays) else ()
        model, places = self._variants.get((names, extra)) or self._add_variant(names, extra)
        ordered: Any = None
        if out is not None:
            ordered = [None] * len(model.outputs)
            for place, array in zip(places, out):
                ordered[place] = array
        results = model.run(*arrays, *[feed[name] for name in extra], out=ordered)
        return [results[place] for place in places]

    def _add_variant(self, names: tuple[str, ...], extra: tuple[str, ...]) -> tuple[Model, list[int]]:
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
        variant = model, [kept.index(self.names.index(name)) for name in names]
        self._variants = latest(self._variants | {(names, extra): variant}, limits.max_specializations)
        return variant


def _is_onnx(file: str | bytes) -> bool:
    from strop.formats.onnx.protobuf import parse

    try:
        return (
            parse(memoryview(file if isinstance(file, bytes) else Path(file).read_bytes()), "Model").graph is not None
        )
    except (ModelError, OSError):
        return False
