"""Values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strop.ir.dims import Dim, Shape
from strop.ir.types import Quantization, TensorType
from strop.storage.memory import settled

# What Python's operators mean on values; `strop.operators` fills this in.
OVERLOADS: dict[str, Callable[..., Value]] = {}


def _overload(name: str, reflected: bool = False) -> Callable[..., Value]:
    return lambda *operands: OVERLOADS[name](*(operands[::-1] if reflected else operands))


class Value:
    """A tensor in a graph: an input, a constant (it has `data`) or the result of `producer`.

    `index` is the tensor's number in the file that it came from. `==` is identity; `equal` compares elements.
    """

    __slots__ = ("data", "index", "name", "producer", "type")
    __array_ufunc__ = None

    def __init__(
        self, type: TensorType, name: str = "", data: np.ndarray | None = None, index: int | None = None
    ) -> None:
        self.type = type
        self.name = name
        self.data = None if data is None else settled(data)
        self.index = index
        self.producer: Node | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        return self.type.size

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    @property
    def op(self) -> str | None:
        """The producer's operator."""
        return self.producer.op if self.producer else None

    def __repr__(self) -> str:
        return f"<{self.name or self.op or ('input' if self.data is None else 'constant')}: {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value until the graph runs; use `where` or `cond`")

    __iter__ = None  # without this, __getitem__ would make every value an endless sequence
    __add__, __radd__ = _overload("add"), _overload("add", True)
    __sub__, __rsub__ = _overload("sub"), _overload("sub", True)
    __mul__, __rmul__ = _overload("mul"), _overload("mul", True)
    __truediv__, __rtruediv__ = _overload("truediv"), _overload("truediv", True)
    __floordiv__, __rfloordiv__ = _overload("floordiv"), _overload("floordiv", True)
    __mod__, __rmod__ = _overload("mod"), _overload("mod", True)
    __pow__, __rpow__ = _overload("pow"), _overload("pow", True)
    __matmul__, __rmatmul__ = _overload("matmul"), _overload("matmul", True)
    __and__, __rand__ = _overload("and"), _overload("and", True)
    __or__, __ror__ = _overload("or"), _overload("or", True)
    __xor__, __rxor__ = _overload("xor"), _overload("xor", True)
    __lshift__, __rlshift__ = _overload("lshift"), _overload("lshift", True)
    __rshift__, __rrshift__ = _overload("rshift"), _overload("rshift", True)
    __lt__, __gt__ = _overload("lt"), _overload("lt", True)
    __le__, __ge__ = _overload("le"), _overload("le", True)
    __neg__, __abs__, __invert__ = _overload("neg"), _overload("abs"), _overload("invert")
    __getitem__ = _overload("getitem")


@dataclass(eq=False)
class Node:
    """One application of an operator. An optional input that is left out is `None`.

    `name` is the model's own name for the layer; nodes made by decomposing it inherit it.
    """

    op: str
    inputs: list[Any]
    outputs: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def subgraphs(self) -> list[Graph]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]

    def __repr__(self) -> str:
        return f"{self.op} {self.name!r}" if self.name else self.op


@dataclass(frozen=True)
class Variable:
    """State that lasts from one run to the next. Variables with one name are the same variable."""

    name: str
    initial: np.ndarray = field(compare=False, repr=False)
    random: bool = field(default=False, compare=False, repr=False)  # each stream starts it from bits of its own

    @property
    def type(self) -> TensorType:
        return TensorType(self.initial.dtype, self.initial.shape)


@dataclass(eq=False)
class Graph:
    """Nodes in the order in which they run. A subgraph is closed: it sees only its inputs and constants.

    `usual` gives the values that the file declares for symbols which it also lets vary. `metadata` holds plain
    data from the file (labels, signatures, input scaling), which `Model.metadata` passes on. `entries` are the
    file's other entry points, by signature name; they share this graph's variables.
    """

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    name: str = ""
    usual: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, Graph] = field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included; a subgraph that nodes share is visited once."""
        pending, seen = [self], {self}
        while pending:
            for node in pending.pop().nodes:
                yield node
                for attr in node.attrs.values():
                    if isinstance(attr, Graph) and attr not in seen:
                        seen.add(attr)
                        pending.append(attr)

    def values(self) -> list[Value]:
        """Inputs, constants and results of this graph, once each, in order of appearance."""
        used = [value for node in self.nodes for value in (*node.inputs, *node.outputs) if value is not None]
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs]))

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each use."""
        users: dict[Value, list[Node]] = {value: [] for value in self.values()}
        for node in self.nodes:
            for value in node.inputs:
                if value is not None:
                    users[value].append(node)
        return users

    def with_outputs(self, outputs: Sequence[Value]) -> Graph:
        return replace(self, outputs=list(outputs))

    def __getstate__(self) -> dict[str, Any]:
        return {"nodes": self.nodes, **vars(self)}  # nodes first and in order, so that pickling never recurses deeply

    def __str__(self) -> str:
        from strop.ir.printer import print_graph

        return print_graph(self)
