"""Running named passes on a model file, for `strop opt`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from strop import formats
from strop.errors import InputError, ModelError
from strop.files import write_whole
from strop.formats.broadcast import make_broadcastable
from strop.formats.tosa import text_edit
from strop.ir import TensorType, check_graph
from strop.ir.facts import Facts
from strop.operators.replay import unknown_operators
from strop.passes import PASSES
from strop.passes.decompose import decompose
from strop.runtime.options import Options
from strop.storage.external import Folder


def summaries() -> dict[str, str]:
    """Each pass with the first paragraph of its module's docstring."""
    functions = {"decompose": decompose, "make-broadcastable": make_broadcastable, **PASSES}
    texts = {name: inspect.getdoc(inspect.getmodule(function)) or "" for name, function in functions.items()}
    return {name: " ".join(text.split("\n\n")[0].split()) for name, text in texts.items()}


class Rewriter:
    """A model on its way through passes. MLIR text stays text for as long as each pass can edit it."""

    def __init__(
        self, path: Path, passes: Sequence[str], rounding: Any, shapes: Mapping[str, Any] | None = None
    ) -> None:
        if unknown := [name for name in passes if name not in summaries()]:
            raise InputError(f"no pass is called {unknown[0]!r}; the passes are {', '.join(summaries())}")
        self.passes, self.rounding, self.decomposed = passes, Options(rounding=rounding).rounding, False
        data = path.read_bytes()
        is_text = formats.detect(data) == "tosa" and data[4:8] != b"TOSA"
        self.text = data.decode(errors="surrogateescape") if is_text else None
        self.graph = formats.read(data, Folder.beside(path), any_operators=True)
        if shapes:
            self.fix_shapes(shapes)

    def __str__(self) -> str:
        return str(self.graph) if self.text is None else self.text

    def run(self) -> Iterator[str]:
        """Apply the passes, yielding the name of each when it is done."""
        for name in self.passes:
            if name == "make-broadcastable":
                self.text = self.text and text_edit.make_broadcastable(self.text)
                self.graph = make_broadcastable(self.graph)
            else:
                self.decompose()
                self.graph = PASSES[name](self.graph) if name in PASSES else self.graph
            check_graph(self.graph)
            yield name

    def save(self, path: Path) -> None:
        if self.text is not None and path.suffix == ".mlir" and self.passes:
            write_whole(path, self.text.encode(errors="surrogateescape"))
        else:
            formats.save(self.graph, path, rounding=self.rounding)

    def fix_shapes(self, shapes: Mapping[str, Any]) -> None:
        inputs = {value.name: value for value in self.graph.inputs}
        for name, shape in shapes.items():
            if name not in inputs:
                raise InputError(f"the model has no input {name!r}; its inputs are {list(inputs)}")
            inputs[name].type = TensorType(inputs[name].dtype, shape, inputs[name].quantization)
        self.decompose()  # the types that the file declares for other tensors no longer hold

    def decompose(self) -> None:
        if self.decomposed:
            return
        if missing := unknown_operators(self.graph):
            raise ModelError(f"cannot decompose the unsupported operators {', '.join(missing)}")
        lowered = decompose(self.graph, self.rounding, Facts(self.graph.usual))
        if lowered.needs:
            raise ModelError(
                "the model's shapes depend on its inputs; give their sizes with --shape, if that fixes them"
            )
        for new, old in zip(lowered.graph.outputs, self.graph.outputs):
            if new.producer and not new.name:
                new.name = old.name
        self.graph, self.text, self.decomposed = lowered.graph, None, True
