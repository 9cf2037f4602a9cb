"""Put a graph in the form that one target's kernels take.

Contractions become `kernel` nodes. Their padding, operand conversion and weight packing are ordinary nodes, which fold
where they are constant and otherwise fuse with their neighbours. The reference device can run the result.
"""

from __future__ import annotations

from strop.codegen.select import families
from strop.codegen.select.chooser import Choice, Chooser
from strop.codegen.select.embeddings import shrink_embeddings
from strop.codegen.select.order import pack_early
from strop.codegen.select.workload import workload_of
from strop.ir import Graph, check_graph
from strop.passes import simplify
from strop.passes.expansion import expand_all
from strop.passes.selection import SELECT_EARLY, select_early
from strop.settings import DEFAULT, Settings
from strop.simd.target import Target


def prepare(graph: Graph, target: Target, settings: Settings = DEFAULT) -> tuple[Graph, list[Choice]]:
    """The graph, simplified and with its kernels chosen, and what they were chosen from."""
    chooser = Chooser(target, settings, workload_of(graph, settings.workload))
    graph = graph if settings.skips(SELECT_EARLY) else select_early(graph)
    for family in families.BEFORE_PASSES:
        graph = family.select(graph, chooser)
    graph = simplify(graph, settings)
    for family in families.AFTER_PASSES:
        graph = family.select(graph, chooser)
    prepared = pack_early(expand_all(shrink_embeddings(graph, target)))
    check_graph(prepared)
    return prepared, chooser.choices
