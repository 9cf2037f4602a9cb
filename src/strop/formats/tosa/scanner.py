"""The lower half of MLIR's grammar: tokens, types and attributes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import numpy as np

from strop import limits
from strop.errors import ModelError
from strop.formats.tosa.types import ELEMENTS, TosaType, dtype_of, is_float, unpack, width_of
from strop.ir import Quantization, Value, symbol
from strop.operators.replay import MALFORMED

T = TypeVar("T")

SPACE = re.compile(r"(?:[\s\ufeff]+|//[^\n]*)*+")
WORD = re.compile(r"[A-Za-z_][\w$.]*")
STRING = re.compile(r'"(?:[^"\\\n]+|\\.)*+"')
NUMBER = re.compile(r"0x[0-9A-Fa-f]{1,16}\b|[-+]?\d{1,400}(?:\.\d*)?(?:[eE][-+]?\d+)?")
ALIAS = re.compile(r"[#!][\w$.]+")
DIMENSION = re.compile(r"(?:\d{1,18}|[?*])\s*x")
LITERALS = re.compile(r"[^<>]*")
BRACKET = re.compile(rf"->|{STRING.pattern}|[(<\[{{)>\]}}]")
RESOURCE = re.compile(r'(?<![\w$.-])([\w$.-]++)"?\s*:\s*"0x[0-9A-Fa-f]{8}([0-9A-Fa-f]*)"')  # after an alignment word


class Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = self.end = 0  # the start of the next token, and the end of the last one
        self.depth = 0
        self.aliases: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}  # the text that each alias stands for
        self.resources = dict(RESOURCE.findall(text.partition("{-#")[2]))
        self.advance(0)

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        position = self.position if position is None else position
        line, column = self.text.count("\n", 0, position) + 1, position - self.text.rfind("\n", 0, position)
        raise ModelError(f"line {line}, column {column}: {problem}") from None

    def expected(self, what: str) -> NoReturn:
        found = self.text[self.position : self.position + 20].splitlines()
        self.fail(f"expected {what}, found {repr(found[0]) if found else 'the end of the file'}")

    @contextmanager
    def located(self, position: int) -> Iterator[None]:
        """Give a line and column to the errors of a block that does no scanning."""
        try:
            yield
        except (ModelError, *MALFORMED) as error:
            self.fail(str(error) if isinstance(error, ModelError) else f"invalid operands or values: {error}", position)

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > 2 * limits.max_nesting:
            self.fail(f"nested deeper than twice strop.limits.max_nesting ({limits.max_nesting})")
        yield
        self.depth -= 1

    def advance(self, end: int) -> None:
        self.end, self.position = end, SPACE.match(self.text, end).end()  # type: ignore[union-attr]

    def sees(self, *literals: str) -> bool:
        return self.text.startswith(literals, self.position)

    def accept(self, literal: str) -> bool:
        if found := self.sees(literal):
            self.advance(self.position + len(literal))
        return found

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            self.expected(repr(literal))

    def match(self, pattern: re.Pattern[str]) -> str:
        """The next token if it fits the pattern, else an empty string."""
        if found := pattern.match(self.text, self.position):
            self.advance(found.end())
        return found.group() if found else ""

    def require(self, pattern: re.Pattern[str], what: str) -> str:
        return self.match(pattern) or self.expected(what)

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        self.expect(brackets[0])
        with self.nested():
            items = [] if self.sees(brackets[1]) else self.separated(item)
        self.expect(brackets[1])
        return items

    def skip_brackets(self) -> str:
        """The text within the brackets that open here."""
        start, depth = self.position, 0
        for found in BRACKET.finditer(self.text, start):
            if found.group() in "(<[{":
                depth += 1
            elif found.group() in ")>]}":
                depth -= 1
            if depth == 0:
                self.advance(found.end())
                return self.text[start + 1 : found.start()]
        self.fail("this bracket is never closed")

    def skip_location(self) -> None:
        if self.sees("loc("):
            self.accept("loc")
            self.skip_brackets()

    def string(self) -> str:
        def unescape(found: re.Match[bytes]) -> bytes:
            return bytes.fromhex(found[1].decode()) if found[1] else {b"n": b"\n", b"t": b"\t"}.get(found[2], found[2])

        quoted = self.require(STRING, "a string").encode(errors="surrogateescape")
        return re.sub(rb"\\(?:([0-9A-Fa-f]{2})|(.))", unescape, quoted[1:-1]).decode(errors="surrogateescape")

    def name(self) -> str:
        return self.string() if self.sees('"') else self.require(WORD, "a name")

    def symbol(self) -> str:
        self.expect("@")
        return self.name()

    def number(self) -> int | float:
        return _number(self.require(NUMBER, "a number"))

    def type(self) -> TosaType:
        start, dims = self.position, list[Any]()
        if self.accept("tensor<"):
            while dim := self.match(DIMENSION)[:-1].strip():
                dims.append(int(dim) if dim.isdigit() else dim)
            element, quantization = self.element()
            self.expect(">")
        elif self.accept("!tosa.shape<"):
            element, quantization, dims = "shape", None, [self.number()]
            self.expect(">")
        elif isinstance(alias := self.aliases.get(self.match(ALIAS)), TosaType):
            return alias
        else:
            self.advance(start)
            self.expected("a tensor type")
        # Each `?` is a size of its own.
        shape = [symbol(f"d{start}_{axis}") if dim == "?" else dim for axis, dim in enumerate(dims) if dim != "*"]
        with self.located(start):
            return TosaType(element, shape, quantization, "*" not in dims)

    def element(self) -> tuple[str, Quantization | None]:
        start = self.position
        if not self.accept("!quant.uniform"):
            return re.sub("^si", "i", self.require(WORD, "an element type")), None
        body = self.skip_brackets()
        with self.located(start):
            head, scales = body.split(",", 1)
            storage, _, *axis = re.sub("<[^<>]*>", "", head).split(":")
            pairs = [(*pair.split(":"), "0")[:2] for pair in scales.strip(" {}").split(",")]
            scale, zero_point = [float(pair[0]) for pair in pairs], [int(pair[1]) for pair in pairs]
            return re.sub(r"^u(?=\d)", "ui", storage.strip()), Quantization(scale, zero_point, *map(int, axis[:1]))

    def dictionary(self) -> dict[str, Any]:
        return dict(self.enclosed("{}", lambda: (self.name(), self.attribute() if self.accept("=") else True)))

    def attribute(self) -> Any:
        """A Python number, string, list or dictionary; a type; or, for a tensor, a constant value."""
        if self.sees("["):
            return self.enclosed("[]", self.attribute)
        if self.sees("{"):
            return self.dictionary()
        if self.sees('"', "@"):
            return self.string() if self.sees('"') else self.symbol()
        if self.sees("dense<", "dense_resource<"):
            return self.dense()
        if self.sees("tensor<", "!"):
            return self.type()
        if self.sees("("):  # a function's type, which its block and its return repeat
            self.skip_brackets()
            self.expect("->")
            return self.skip_brackets() if self.sees("(") else self.type()
        if self.accept("array<"):
            self.element()
            items = self.separated(self.number) if self.accept(":") else []
            self.expect(">")
            return items
        start = self.position
        if literal := self.match(NUMBER):
            element = self.element()[0] if self.accept(":") else ""
            with self.located(start):
                return float(_elements([literal], element)[0]) if is_float(element) else _number(literal)
        word = self.match(WORD) or self.require(ALIAS, "an attribute")
        if not self.sees("<", "("):
            return {"true": True, "false": False}.get(word, self.aliases.get(word, word))
        body = self.skip_brackets()  # an enumeration, or a record of zero points
        return {name: int(n) for name, n in re.findall(r"\b(\w++) = (-?\d{1,18})\b", body)} or body.strip()

    def dense(self) -> Value:
        start = self.position
        if self.accept("dense_resource<"):
            key = self.name()
            body = f'"0x{self.resources[key]}"' if key in self.resources else self.fail(f"no resource {key!r}", start)
        else:
            self.expect("dense<")
            body = self.match(LITERALS).strip()
        self.expect(">")
        self.expect(":")
        type = self.type()
        with self.located(start):
            if not isinstance(type.size, int) or not type.ranked:
                raise ModelError("a constant needs a fixed shape")
            data = _from_hex(body[3:-1], type) if body.startswith('"0x') else _from_literals(body, type)
            if data.size not in (1, type.size):
                raise ModelError(f"{data.size} elements do not make a {type}")
            shape = tuple(map(int, type.shape))
            return Value(type, data=data.reshape(shape) if data.size == type.size else np.broadcast_to(data[0], shape))


def _number(literal: str) -> int | float:
    if literal.startswith("0x"):
        return int(literal, 16)
    return int(literal) if literal.lstrip("+-").isdigit() else float(literal)


def _from_hex(digits: str, type: TosaType) -> np.ndarray:
    raw = bytes.fromhex(digits)
    if type.element == "i1" and len(raw) == (type.size + 7) // 8:  # older versions of MLIR pack the bits
        return np.unpackbits(np.frombuffer(raw, np.uint8), count=int(type.size), bitorder="little") != 0
    return unpack(raw, type.element, -(-len(raw) // width_of(type.element)))


def _from_literals(body: str, type: TosaType) -> np.ndarray:
    literals = re.findall(r"[^\s,\[\]]+", body)
    if body.count("[") != body.count("]") or ("[" in body and len(literals) != type.size):
        raise ModelError(f"these {len(literals)} elements do not make a {type}")
    return _elements(literals, type.element)


def _elements(literals: list[str], element: str) -> np.ndarray:
    dtype = dtype_of(element)
    if is_float(element):  # in hexadecimal, a float is given by its bits
        numbers = [unpack(int(x, 16).to_bytes(8, "little"), element, 1)[0] if "x" in x else float(x) for x in literals]
        with np.errstate(over="ignore"):
            return np.array(numbers, np.float64).astype(dtype)
    integers = [int(x == "true") if x in ("true", "false") else int(x, 16 if "x" in x else 10) for x in literals]
    bits = int(element.lstrip("ui")) if element[-1].isdigit() else 64
    if integers and not -(1 << bits - 1) <= min(integers) <= max(integers) < 1 << bits:
        raise ModelError(f"a number is out of range for {element} ({ELEMENTS[element]})")
    return np.array(integers, np.int64).astype(dtype)
