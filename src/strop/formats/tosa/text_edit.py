"""Make-broadcastable as an edit of MLIR text, which leaves every other character as it is."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from strop.formats.tosa.legacy import MARKS
from strop.formats.tosa.ranks import OPERANDS, leading_ones, reshape_target
from strop.formats.tosa.syntax import VALUE, Operation, Parser

Edit = tuple[int, int, str]  # the span to replace, and its new text


def make_broadcastable(text: str) -> str:
    """The program with a reshape before each operand of lower rank, spelled as the program's TOSA version does."""
    editor = _Editor(text)
    pieces, done = [], 0
    for start, end, new in sorted((edit for op in editor.operations for edit in editor.edits(op)), key=lambda e: e[0]):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


class _Editor:
    def __init__(self, text: str) -> None:
        self.text, self.parser = text, Parser(text)
        self.operations = list(self.parser.program().walk())
        used = set(VALUE.findall(text))
        self.names = (name for i in count() if (name := f"%broadcast{i}") not in used)
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self.before_arrays = any(op.name == "func" and text.startswith("func ", op.position) for op in self.operations)
        self.before_shapes = any(op.name.startswith("tosa.") and MARKS & op.attrs.keys() for op in self.operations)

    def edits(self, op: Operation) -> Iterator[Edit]:
        types = op.operand_types[: OPERANDS.get(op.name, 0)]
        with self.parser.located(op.position):
            for use, written, missing in zip(op.operands, types, leading_ones([each.type for each in types])):
                if missing:
                    source, old = self.text[use.position : use.end], self.text[written.start : written.end]
                    new = self.parser.spellings.get(old, old).replace("<", "<" + "1x" * missing, 1)
                    name, dims = next(self.names), reshape_target((1,) * missing + written.type.shape)
                    line = self.text[self.text.rfind("\n", 0, op.position) + 1 : op.position]
                    margin = line if line.isspace() else ""
                    for added in self.reshape(op, name, source, dims, old, new):
                        yield op.position, op.position, added + self.newline + margin
                    yield use.position, use.end, name
                    yield written.start, written.end, new

    def reshape(self, op: Operation, name: str, source: str, dims: list[int], old: str, new: str) -> Iterator[str]:
        sizes, attribute = ", ".join(map(str, dims)), ""
        if self.before_arrays or self.before_shapes:
            attribute = f" {{new_shape = [{sizes}]}}" if self.before_arrays else f" {{new_shape = array<i64: {sizes}>}}"
        else:  # only the generic form of a constant is the same in every version of MLIR
            type, values = f"!tosa.shape<{len(dims)}>", f"dense<[{sizes}]> : tensor<{len(dims)}xindex>"
            shape = next(self.names)
            yield f'{shape} = "tosa.const_shape"() <{{values = {values}}}> : () -> {type}'
            source, old = f"{source}, {shape}", f"{old}, {type}"
        call = f'"tosa.reshape"({source})' if op.generic else f"tosa.reshape {source}"
        yield f"{name} = {call}{attribute} : ({old}) -> {new}"
