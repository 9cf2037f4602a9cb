"""The upper half of MLIR's grammar: operations and regions, in generic form and in each of TOSA's custom forms."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strop.formats.tosa.scanner import ALIAS, WORD, Scanner
from strop.formats.tosa.types import TosaType

VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
RESULT_COUNT = re.compile(r":\s*\d{1,4}")
LABEL = re.compile(r"\^[\w$.-]+")
KEYWORD = re.compile(r"\w+(?=[(<])")
VISIBILITY = re.compile(r"(?:private|public|nested)\b")


class Use(NamedTuple):
    name: str
    position: int
    end: int


class Written(NamedTuple):
    """A type, and where it stands in the text."""

    type: TosaType
    start: int
    end: int


@dataclass
class Block:
    arguments: list[tuple[str, TosaType]] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


@dataclass
class Operation:
    name: str
    position: int
    generic: bool
    results: list[str]
    operands: list[Use] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)
    operand_types: list[Written] = field(default_factory=list)
    result_types: list[TosaType] = field(default_factory=list)


class Parser(Scanner):
    """Parses MLIR text. Custom forms are brought to the generic one: the same attributes, under the same names."""

    def program(self) -> Block:
        block = Block()
        while self.position < len(self.text) and not self.sees("{-#"):
            if alias := self.match(ALIAS):
                self.expect("=")
                start, self.aliases[alias] = self.position, self.attribute()
                self.spellings[alias] = self.spellings.get(written := self.text[start : self.end], written)
            else:
                block.operations.append(self.operation())
        return block

    def operation(self) -> Operation:
        start, results = self.position, []
        if self.sees("%"):
            results = [name for group in self.separated(self.result_group) for name in group]
            self.expect("=")
        generic = self.sees('"')
        op = Operation(self.string() if generic else self.require(WORD, "an operation"), start, generic, results)
        forms = {
            "module": self.module,
            "func": self.function,
            "return": self.terminator,
            "yield": self.terminator,
            "cond_if": self.branch,
            "while_loop": self.loop,
            "variable": self.variable,
            "variable_read": self.variable,
            "variable_write": self.variable,
        }
        op.name = re.sub(r"^(builtin|func|std)\.", "", op.name).replace("variable.", "variable_")
        (self.generic if generic else forms.get(op.name.removeprefix("tosa."), self.custom))(op)
        self.skip_location()
        if len(op.results) not in (0, len(op.result_types)):
            self.fail(f"{op.name} names {len(op.results)} results but has {len(op.result_types)}", start)
        return op

    def result_group(self) -> list[str]:
        name = self.use().name
        return [name, *[f"{name}#{i}" for i in range(1, int(self.match(RESULT_COUNT)[1:] or 1))]]

    def use(self) -> Use:
        position = self.position
        return Use(self.require(VALUE, "a value such as %0").removesuffix("#0"), position, self.end)

    def written(self) -> Written:
        start = self.position
        return Written(self.type(), start, self.end)

    def signature(self, op: Operation) -> None:
        start = self.position
        op.operand_types = self.enclosed("()", self.written)
        if len(op.operand_types) != len(op.operands):
            self.fail(f"{op.name} has {len(op.operands)} operands but {len(op.operand_types)} operand types", start)
        self.expect("->")
        op.result_types = self.types()

    def types(self) -> list[TosaType]:
        return self.enclosed("()", self.type) if self.sees("(") else [self.type()]

    def attributes(self, op: Operation) -> None:
        if self.accept("<"):
            op.attrs |= self.dictionary()
            self.expect(">")
        if self.sees("{"):
            op.attrs |= self.dictionary()

    def region(self, arguments: list[tuple[str, TosaType]] | None = None) -> Block:
        self.expect("{")
        block = Block(arguments or [])
        if self.match(LABEL):
            if self.sees("("):
                block.arguments = [argument[:2] for argument in self.enclosed("()", self.argument)]
            self.expect(":")
        with self.nested():
            while not self.accept("}"):
                block.operations.append(self.operation())
        return block

    def argument(self) -> tuple[str, TosaType, dict[str, Any]]:
        name = self.use().name
        self.expect(":")
        return name, *self.annotated_type()

    def annotated_type(self) -> tuple[TosaType, dict[str, Any]]:
        annotated = self.type(), self.dictionary() if self.sees("{") else {}
        self.skip_location()
        return annotated

    def generic(self, op: Operation) -> None:
        op.operands = self.enclosed("()", self.use)
        self.attributes(op)
        if self.sees("("):
            op.regions = self.enclosed("()", self.region)
            self.attributes(op)
        self.expect(":")
        self.signature(op)

    def custom(self, op: Operation) -> None:
        """Parse an operation in its custom form.

        `%a, %b {name = value} : (types) -> types`, or with `name(value)` and `name<CASE>` for the braces.
        """
        op.operands = self.separated(self.use) if self.sees("%") else []
        while keyword := self.match(KEYWORD):
            values = self.enclosed("()" if self.sees("(") else "<>", self.attribute)
            op.attrs[keyword] = values[0] if len(values) == 1 else values
        self.attributes(op)
        self.expect(":")
        if self.sees("("):
            self.signature(op)
        else:
            op.result_types = [self.type()]

    def module(self, op: Operation) -> None:
        if self.sees("@"):
            self.symbol()
        if self.accept("attributes"):
            self.attributes(op)
        op.regions = [self.region()]

    def function(self, op: Operation) -> None:
        self.match(VISIBILITY)
        op.attrs["sym_name"] = self.symbol()
        arguments = self.enclosed("()", self.argument)
        op.attrs["arg_attrs"] = [argument[2] for argument in arguments]
        if self.accept("->"):
            results = self.enclosed("()", self.annotated_type) if self.sees("(") else [(self.type(), {})]
            op.attrs["res_attrs"] = [attrs for _, attrs in results]
        if self.accept("attributes"):
            self.attributes(op)
        op.regions = [self.region([argument[:2] for argument in arguments])]

    def terminator(self, op: Operation) -> None:
        if self.sees("%"):
            op.operands = self.separated(self.use)
            self.expect(":")
            op.operand_types = self.separated(self.written)

    def bindings(self, op: Operation) -> list[str]:
        """Parse the bindings of a region.

        `(%inner = %outer, ...)`: the outer values become operands, and the inner names are returned.
        """

        def binding() -> str:
            name = self.use().name
            self.expect("=")
            op.operands.append(self.use())
            return name

        return self.enclosed("()", binding) if self.sees("(") else []

    def branch(self, op: Operation) -> None:
        op.operands = [self.use()]
        names = self.bindings(op)
        if self.accept(":"):
            self.type()
        arguments = list(zip(names, self.enclosed("()", self.type))) if self.sees("(") else []
        op.result_types = self.types() if self.accept("->") else []
        op.regions = [self.region(arguments)]
        self.expect("else")
        op.regions.append(self.region(arguments))

    def loop(self, op: Operation) -> None:
        names = self.bindings(op)
        self.expect(":")
        self.signature(op)
        op.regions = [self.region([(name, written.type) for name, written in zip(names, op.operand_types)])]
        self.expect("do")
        op.regions.append(self.region())

    def variable(self, op: Operation) -> None:
        op.attrs["name"] = self.symbol()
        op.operands = [self.use()] if self.accept(",") else []
        self.attributes(op)
        if self.accept("="):
            op.attrs["initial_value"] = self.dense()
            return
        self.expect(":")
        op.attrs["type"] = self.type()
        op.result_types = [op.attrs["type"]] * len(op.results)
