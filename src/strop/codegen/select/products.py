"""The family of matrix products and convolutions, whose methods are in `codegen.contractions`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from strop.codegen.contractions import METHODS, method_module
from strop.codegen.contractions.problem import Convolution, Problem
from strop.codegen.select.chooser import Candidate, Chooser, Site
from strop.codegen.select.peepholes import peephole
from strop.ir import Graph, Node, Value
from strop.ir.dims import product
from strop.operators import primitives as p

OPERATORS = ("contract", "convolve")


def _full_name(method: str, variant: str) -> str:
    return f"{method}/{variant}" if variant else method


NAMES = [_full_name(name, variant) for name in METHODS for variant in vars(method_module(name)).get("VARIANTS", [""])]


def select(graph: Graph, chooser: Chooser) -> Graph:
    return chooser.replace(graph, _offers, partial(_without_kernel, chooser))


def _offers(site: Site) -> Iterator[Candidate]:
    if site.node.op not in OPERATORS or _is_empty(site.inputs):
        return
    problem = _problem(site)
    for method in METHODS:
        if not site.settings.skips(method):
            for candidate in method_module(method).candidates(problem):
                yield candidate._replace(name=_full_name(method, candidate.name))


def _problem(site: Site) -> Problem:
    node, (x, weights) = site.node, site.inputs
    window = Convolution(*[node.attrs[name] for name in Convolution._fields]) if node.op == "convolve" else None
    depth = product(weights.shape[1:]) if window else x.shape[-1]
    return Problem(
        x,
        weights,
        window,
        node.output.type,
        macs=node.output.size * depth,
        target=site.target,
        settings=site.settings,
        workload=site.workload,
        needs_exact_sum=site.needs_exact_sum,
        owns_x=len(site.uses.users[node.inputs[0]]) == 1,
    )


def _without_kernel(chooser: Chooser, node: Node, inputs: list[Value]) -> Value | None:
    if node.op not in OPERATORS:
        return peephole(node, inputs)
    if not _is_empty(inputs):
        raise chooser.none_left(node)
    return p.full(node.output.shape, 0, node.output.dtype)


def _is_empty(operands: list[Value]) -> bool:
    return any(each.size == 0 for each in operands)
