"""The tape on which operators record nodes, and what they assume while doing so."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from strop import limits
from strop.errors import ModelError
from strop.ir import Dim, Expr, Graph, Node, Shape, Value, Variable
from strop.ir.check import check_count
from strop.ir.dims import at_least, bounds, constant_term
from strop.ir.facts import NO_FACTS, Facts, Guard
from strop.ir.inner import inner_symbols, overflow_margins
from strop.ir.names import DataName, InnerName

T = TypeVar("T")
Rounding = Literal["fast", "reference", "micro"]
EFFECTS = frozenset({"write_state", "check", "bind", "host", "measure", "assume"})


@dataclass
class Context:
    """What one lowering shares among its tapes.

    `facts` are the symbols and values pinned for this compilation. `guards` are dimensions that must come out
    non-negative at run time; if one does not, the runtime lowers again with more facts.
    """

    rounding: Rounding = "fast"
    facts: Facts = NO_FACTS
    guards: dict[Expr, Guard] = field(default_factory=dict)
    layer: str = ""  # the model's name for the node being decomposed
    path: tuple[int, ...] = ()  # that node's position, through subgraphs
    names: int = 0  # unknowns named so far at this position
    recorded: int = 0
    replayed: int = 0  # nodes of graphs, which may be very many and yet record nothing
    presumes: bool = False  # someone will check the guards, so some may be added only to keep sizes simple
    may_cut: bool = False  # the runtime will run the graph, so cuts may be added only to keep sizes simple
    folds_all: bool = False  # the inputs are a run's own, and everything is computed as it is recorded
    measures: bool = False  # whether there may be inner sizes
    looping: bool = False  # there may, and a loop's body is being recorded
    inner_sizes: list[str] = field(default_factory=list)
    has_float64: bool = True  # false for a format that is being written and lacks it
    tracing: bool = False  # a user's function is being recorded, by `strop.trace`
    inputs: Mapping[Value, int] = field(default_factory=dict)  # those of the model, with their positions
    tables: dict[SideTable[Any], Any] = field(default_factory=dict)

    def fresh_name(self) -> str:
        """A name for an unknown that is the same whenever this node is lowered, whatever the facts."""
        self.names += 1
        return f"#{'.'.join(map(str, self.path))}:{self.names}"


class SideTable(Generic[T]):
    """What some operators that work together remember during a lowering. Their module declares it once."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make

    def get(self) -> T:
        """The current lowering's table, which starts as `make()`."""
        tables = current().context.tables
        if self not in tables:
            tables[self] = self.make()
        return tables[self]


@dataclass
class Tape:
    context: Context
    depth: int = 0  # control-flow bodies that enclose this tape
    nodes: list[Node] = field(default_factory=list)
    known: dict[Hashable, list[Any]] = field(default_factory=dict)  # results of nodes and sizes, to share equal ones

    def append(self, node: Node) -> None:
        self.context.recorded += 1
        check_count(self.context.recorded)
        self.nodes.append(node)

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """The recorded nodes that the outputs need, or that have effects."""
        return Graph(list(inputs), list(outputs), live_nodes(self.nodes, outputs))

    def variables(self) -> list[Variable]:
        """The variables that the recorded nodes read or write."""
        nodes = Graph([], [], self.nodes).walk()
        return list(dict.fromkeys(node.attrs["variable"] for node in nodes if node.op in ("read_state", "write_state")))


_current: ContextVar[Tape | None] = ContextVar("tape", default=None)


@contextmanager
def recording(context: Context | None = None, depth: int = 0) -> Iterator[Tape]:
    """Record on a new tape until the block ends."""
    if depth > limits.max_nesting:
        raise ModelError(f"subgraphs nest deeper than strop.limits.max_nesting ({limits.max_nesting})")
    tape = Tape(context or Context(), depth)
    token = _current.set(tape)
    try:
        yield tape
    finally:
        _current.reset(token)


def is_recording() -> bool:
    return _current.get() is not None


def current() -> Tape:
    tape = _current.get()
    if tape is None:
        raise ModelError("graph values can be used only inside the function given to strop.trace")
    return tape


def rounding() -> Rounding:
    return current().context.rounding


def has_effects(node: Node) -> bool:
    if node.op in EFFECTS or "varying" in node.attrs:  # what follows may use only the sizes that it defines
        return True
    return any(has_effects(inner) for graph in node.subgraphs for inner in graph.nodes)


def live_nodes(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or has_effects(node):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def holds(dim: Dim) -> bool:
    """Whether `dim >= 0` for all values of the symbols that the guards so far allow."""
    if (known := at_least(dim, 0)) or not isinstance(dim, Expr):
        return known
    part, constant = dim.symbolic_part, constant_term(dim)
    return any(guard.symbolic_part == part and constant_term(guard) <= constant for guard in current().context.guards)


def presume(dim: Dim) -> bool:
    """Go on as if `dim >= 0`, if that is allowed. Sizes that come from data are too unruly for it."""
    if (known := holds(dim)) or not isinstance(dim, Expr):
        return known
    context = current().context
    from_data = any(isinstance(name, DataName | InnerName) for name in dim.symbols)
    if not context.presumes or from_data or bounds(dim)[1] < 0:
        return False
    context.guards[dim] = Guard(context.layer, optional=True)
    return True


def pinned_size(dim: Dim) -> Dim:
    """`dim`, or its value if that is a fact. Guards then say so, since the code may be tried on other sizes."""
    if not isinstance(dim, Expr):
        return dim
    facts = current().context.facts
    value = facts.sizes.get(dim.text, facts.expressions.get(dim, dim))
    return assume_equal(dim, value, f"{dim} cannot be {value}")


def assume_at_least(dim: Dim, least: Dim, problem: str, sides: tuple[Dim, ...] = (), broadcasts: bool = False) -> None:
    """Go on as if `dim >= least`: a `ModelError` if it cannot be, a guard if it depends on symbols."""
    low, high = bounds(margin := dim - least)
    if high < 0:
        raise ModelError(problem)
    if not isinstance(margin, Expr) or low >= 0:
        return
    tape = current()
    if not (tape.context.measures and inner_symbols([margin])):
        tape.context.guards.setdefault(margin, Guard(tape.context.layer, sides=sides, broadcasts=broadcasts))
        return
    for each in (*overflow_margins(margin), margin):  # only the generated code can test these
        if ("assume", each) not in tape.known:
            tape.known["assume", each] = []
            tape.append(Node("assume", [], [], {"margin": each}, tape.context.layer))


def assume_equal(a: Dim, b: Dim, problem: str, broadcasts: bool = False) -> Dim:
    """Go on as if `a == b`, and return the simpler of the two."""
    if a == b:
        return a
    assume_at_least(a, b, problem, (a, b), broadcasts)
    assume_at_least(b, a, problem, (a, b), broadcasts)
    return min(a, b, key=lambda dim: (isinstance(dim, Expr), bool(inner_symbols([dim])), len(str(dim)), str(dim)))


def assume_shape(shape: Shape, wanted: Shape, problem: str) -> None:
    """Go on as if the shapes were equal."""
    if len(shape) != len(wanted):
        raise ModelError(problem)
    for a, b in zip(shape, wanted):
        assume_equal(a, b, problem)
