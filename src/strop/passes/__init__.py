"""Small named rewrites from graph to graph."""

from strop.ir import Graph
from strop.passes.expansion import expand_tails
from strop.passes.gelu import quicken_gelu
from strop.passes.layout import sink_layout
from strop.passes.operands import lighten_operands
from strop.passes.scales import fold_scales
from strop.passes.shuffles import absorb_shuffles
from strop.passes.tables import tabulate_bytes
from strop.settings import DEFAULT, Settings

# Passes over primitives that suit every target, in the order in which they run.
PASSES = {
    "expand-tails": expand_tails,
    "sink-layout": sink_layout,
    "fold-scales": fold_scales,
    "absorb-shuffles": absorb_shuffles,
    "lighten-operands": lighten_operands,
    "tabulate-bytes": tabulate_bytes,
    "quicken-gelu": quicken_gelu,
}


def simplify(graph: Graph, settings: Settings = DEFAULT) -> Graph:
    for name, run in PASSES.items():
        graph = graph if settings.skips(name) else run(graph)
    return graph
