"""The family of decision forests: a walk along each row's path, or a sweep of many rows past every test."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from strop.codegen.select.chooser import Candidate, Chooser, Site
from strop.ir import Graph, Node, Value
from strop.kernels.trees import tables
from strop.kernels.trees.traversal import SWEEP_CYCLES, VECTORS, WALK_CYCLES, Trees
from strop.operators import primitives as p
from strop.operators.primitives.forest import Forest
from strop.passes.rewrite import has_operator
from strop.simd.target import Target

NAMES = ["trees/walk", "trees/sweep"]
SWEEP_BYTES = 1 << 15  # of stack, for the keys of the rows that are swept together


def select(graph: Graph, chooser: Chooser) -> Graph:
    def refuse_forest(node: Node, inputs: list[Value]) -> None:
        if node.op == "forest":
            raise chooser.none_left(node)

    return chooser.replace(graph, _offers, refuse_forest) if has_operator(graph, "forest") else graph


def _offers(site: Site) -> Iterator[Candidate]:
    if site.node.op != "forest":
        return
    (keys,), forest, target = site.inputs, site.node.attrs["forest"], site.target
    rows, lanes, tests = site.estimate(keys.shape[0]), target.lanes(keys.dtype), len(forest.columns)
    build = partial(_build, target, keys, forest)
    yield Candidate("trees/walk", rows * tables.typical_steps(forest) * WALK_CYCLES, partial(build, sweeps=False))
    if lanes > 1 and tests > 0 and keys.shape[1] * VECTORS * target.vector_bytes <= SWEEP_BYTES:
        yield Candidate("trees/sweep", rows * tests * SWEEP_CYCLES / lanes, partial(build, sweeps=True))


def _build(target: Target, keys: Value, forest: Forest, sweeps: bool) -> Value | None:
    if sweeps and not tables.is_sweepable(forest):
        return None
    runs, numbers = tables.cut_into_runs(forest), forest.values.shape[1]
    width = min(1 << (numbers - 1).bit_length(), target.lanes(forest.values.dtype))
    operands = [np.pad(forest.values, [(0, 0), (0, -numbers % width)]), *tables.threaded(forest, runs)]
    if sweeps:
        operands += tables.swept(forest, runs)
    lanes = target.lanes(keys.dtype) if sweeps else 0
    kernel = Trees(forest, forest.kind, numbers, len(runs), width, lanes, tables.typical_steps(forest))
    unsigned = p.bitcast(keys ^ int(np.iinfo(keys.dtype).min), f"u{keys.dtype.itemsize}")
    return kernel(unsigned, *map(p.constant, operands))[:, : forest.width]
