"""The one place that guesses how a model will be called, where its `Workload` does not say."""

from __future__ import annotations

from strop.ir import Graph, Value
from strop.ir.dims import symbols_of
from strop.ir.names import InnerName
from strop.settings import Workload

KEPT_TOKENS = InnerName("#kept")  # of a padded batch; it is tuned for having them all
SEQUENCE = 64
IMAGE_SIDE = 320
VECTOR = 1 << 16
TABLE_ROWS = 1024  # a table that decision trees read is often long, and then worth sharing among threads


def workload_of(graph: Graph, given: Workload, sequence: int = SEQUENCE) -> Workload:
    """The given workload, completed by guesses. `sequence` is the guess for a length that varies."""
    return Workload(given.decodes or _extends_a_cache(graph), {**_guessed_sizes(graph, sequence), **given.typical})


def _guessed_sizes(graph: Graph, sequence: int) -> dict[str, int]:
    """A symbol that stands in several places takes the smallest of their guesses."""
    sizes = {"#count": 4, KEPT_TOKENS: 1 << 30}
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape):
            for name in symbols_of([dim]):
                guess = _guessed_size(name, axis, value.rank, sequence)
                sizes[name] = min(sizes.get(name, guess), guess)
    rows = symbols_of(node.output.shape[0] for node in graph.nodes if node.op == "forest")
    return sizes | dict.fromkeys(rows & sizes.keys(), TABLE_ROWS)


def _guessed_size(name: str, axis: int, rank: int, sequence: int) -> int:
    if "batch" in name.lower():  # recurrent models put it second, where only its name gives it away
        return 1
    if rank == 1:
        return VECTOR
    if axis == 0:
        return 1
    return IMAGE_SIDE if rank == 4 else sequence


def _extends_a_cache(graph: Graph) -> bool:
    """Whether the graph adds to an input of keys or values, as each step of a decoder does."""
    caches = {x for x in graph.inputs if _may_be_cache(x)}
    for node in graph.nodes:
        if not node.inputs or node.inputs[0] not in caches:
            continue
        if node.op == "scatter" or (node.op == "concat" and node.attrs["axis"] in (1, 2)):
            return True
        if node.op in ("reshape", "cast"):
            caches.add(node.output)
    return False


def _may_be_cache(x: Value) -> bool:
    """Whether it is [batch, heads, length, depth] or [batch, length, heads, depth], with a length that varies."""
    return x.rank == 4 and bool(symbols_of(x.shape[1:3])) and not symbols_of(x.shape[3:])
