"""The family of sorts: a heap, which needs no memory of its own, or a radix sort, for long rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from strop.codegen.select.chooser import Candidate, Chooser, Site
from strop.ir import Dim, Graph, Value
from strop.ir.dims import product
from strop.kernels.loops.radix_sort import RadixSort, row_cycles
from strop.kernels.loops.serial import FEW
from strop.operators import primitives as p
from strop.operators.tensors import shapes
from strop.passes.rewrite import has_operator

NAMES = ["sort/heap", "sort/radix"]
LONG = 4096  # what an open length counts as: a heap loses more on a long row than a radix sort does on a short one


def select(graph: Graph, chooser: Chooser) -> Graph:
    return chooser.replace(graph, _offers) if has_operator(graph, "sort") else graph


def _offers(site: Site) -> Iterator[Candidate]:
    if site.node.op != "sort" or site.node.output.size == 0:
        return
    (x,), wanted = site.inputs, site.node.attrs["count"]
    length = x.shape[-1] if isinstance(x.shape[-1], int) else max(site.estimate(x.shape[-1]), LONG)
    count, rows = wanted if isinstance(wanted, int) else length, site.estimate(product(x.shape[:-1]))
    sinks = count * (2 + math.log(max(length / count, 1)))  # that many elements enter the heap, or leave it
    heap = 3 * length + (8 if count <= FEW else 25 * math.log2(count)) * sinks
    yield Candidate("sort/heap", rows * heap, partial(p.top_indices, x, wanted))
    if site.target.lanes(np.dtype(np.int32)) > 1 and not site.target.qemu_board:  # a microcontroller lacks the memory
        yield Candidate("sort/radix", rows * row_cycles(length, count), partial(_radix_sort, x, wanted))


def _radix_sort(x: Value, count: Dim) -> Value:
    rows = shapes.flatten(p.cast(x, np.float32) if x.dtype == np.float16 else x, x.rank - 1)
    positions = shapes.slice_axis(RadixSort()(rows, p.iota(count)), 1, 0, count)
    return p.reshape(positions, (*x.shape[:-1], count))
