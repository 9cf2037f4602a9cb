"""An ATen graph as native regions, with the operators that strop lacks between them.

Views and arithmetic on sizes cost nothing, so they belong to no one: each region, and PyTorch, repeats those that it
needs. A view that leaves the graph thus shares memory exactly as in eager mode.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from strop.compat.torch.region import Region
from strop.errors import ModelError
from strop.formats.aten import fx
from strop.formats.aten.builder import Builder
from strop.operators.replay import unknown_operators
from strop.passes.decompose import decompose

STRIDED = ("aten.as_strided.default", "aten.as_strided_scatter.default")


def with_regions(
    module: GraphModule, weights: Collection[Node], freeze: bool, options: Mapping[str, Any]
) -> GraphModule:
    """A module that calls a `Region` in place of each run of native operators."""
    left = _left_to_pytorch(module)
    free = {node for node in module.graph.nodes if node not in left and _is_free(node)}
    stages = _stages(module.graph, left, free)
    members: dict[int, list[Node]] = {}
    for node, stage in stages.items():
        if node not in free and stage % 2:
            members.setdefault(stage, []).append(node)
    _report(left, stages, len(members))

    contents = {stage: _with_free_sources(nodes, free) for stage, nodes in members.items()}
    inputs = {stage: _sources(nodes) - nodes for stage, nodes in contents.items()}
    outside = [node for node, stage in stages.items() if node not in free and stage % 2 == 0]
    needed = _sources([*outside, module.graph.output_node()]).union(*inputs.values())
    in_pytorch = _with_free_sources([*outside, *(needed & free)], free)
    needed |= _sources(in_pytorch)

    graph, copies = Graph(), dict[Node, Node]()
    for stage in range(max(stages.values(), default=0) + 2):
        if stage in members:
            taken = [node for node in stages if node in inputs[stage]]
            given = [node for node in members[stage] if node in needed]
            part = _extract(module, taken, contents[stage], given)
            region = Region(part, [i for i, node in enumerate(taken) if node in weights], freeze, options)
            results = graph.call_function(region.as_function(), tuple(copies[node] for node in taken))
            copies |= {node: graph.call_function(operator.getitem, (results, i)) for i, node in enumerate(given)}
        for node in stages:
            if stages[node] == stage and node in in_pytorch:
                copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    return GraphModule(module, graph)


def _left_to_pytorch(module: GraphModule) -> dict[Node, str]:
    """The calls that strop cannot take, with the reasons."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    reads_memory = any(fx.name_of(node.target) in STRIDED for node in calls)
    left: dict[Node, str] = {}
    for node in calls:
        if node.target is operator.getitem:
            reason = left.get(node.args[0])
        elif (reads_memory or "empty_strided" in str(node.target)) and not _may_forget_layout(node):
            reason = "it depends on where elements lie in memory"
        else:
            reason = _try_lowering(module, node)
        if reason is not None:
            left[node] = reason
    return left


def _may_forget_layout(node: Node) -> bool:
    """`as_strided` reads a tensor's whole storage, of which a region keeps only the elements."""
    if fx.name_of(node.target) in STRIDED:
        source = node.args[0]
        return source.op == "call_function" and not _is_view(source) and fx.fills_storage(source.meta["val"])
    results = node.meta.get("val")
    tensors = results if isinstance(results, list | tuple) else [results]
    return _is_view(node) or all(fx.fills_storage(each) for each in tensors if isinstance(each, torch.Tensor))


def _try_lowering(module: GraphModule, node: Node) -> str | None:
    """Why the call alone does not reduce to primitives, or `None` if it does."""
    examples = torch.utils._pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    if any(isinstance(each, torch.Tensor) and not each.is_cpu for each in examples):
        return "its tensors are not on the CPU"
    try:
        builder = Builder(composites=False)
        found = {each: _as_input(builder, module, each) for each in node.all_input_nodes}
        results = fx.add_node(builder, module, node, found)
        graph = builder.finish([] if results is None else results if isinstance(results, list) else [results])
        if unknown_operators(graph):
            return ""
        decompose(graph)
    except ModelError as error:
        return str(error)
    return None


def _as_input(builder: Builder, module: GraphModule, node: Node) -> Any:
    if node.op == "get_attr":
        return fx.add_node(builder, module, node, {})
    return builder.input(fx.declare(node.name, node.meta.get("val")))


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False)) or node.target is torch.ops.aten._unsafe_view.default


def _is_free(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "get_attr"
    return _is_view(node) or (
        node.target is not operator.getitem and fx.name_of(node.target).startswith(("aten.scalar.", "aten.sym_"))
    )


def _stages(graph: Graph, left: Collection[Node], free: Collection[Node]) -> dict[Node, int]:
    """When each node runs: PyTorch has the even stages, and each odd one is a region.

    PyTorch's calls keep their order, since they may draw random numbers or have other effects.
    """
    stages: dict[Node, int] = {}
    latest = 0
    for node in graph.nodes:
        ready = max((stages[each] for each in node.all_input_nodes), default=0)
        if node in left and node.target is not operator.getitem:
            latest = stages[node] = max(latest, ready + ready % 2)
        elif node.op == "call_function" and node not in free and node not in left:
            stages[node] = ready | 1
        elif node.op != "output":
            stages[node] = ready
    return stages


def _sources(nodes: Iterable[Node]) -> set[Node]:
    return {source for node in nodes for source in node.all_input_nodes}


def _with_free_sources(nodes: Iterable[Node], free: Collection[Node]) -> set[Node]:
    found = set(nodes)
    pending = list(found)
    while pending:
        fresh = [each for each in pending.pop().all_input_nodes if each in free and each not in found]
        found.update(fresh)
        pending += fresh
    return found


def _extract(module: GraphModule, inputs: list[Node], nodes: Collection[Node], outputs: list[Node]) -> GraphModule:
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in module.graph.nodes:
        if node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule(module, graph)


def _report(left: Mapping[Node, str], stages: Mapping[Node, int], regions: int) -> None:
    """A view of an input is not worth a word: it computes nothing, and cuts no region."""
    reasons = {
        str(node.target): reason
        for node, reason in left.items()
        if node.target is not operator.getitem and not (_is_view(node) and stages[node] == 0)
    }
    named = ", ".join(f"{name} ({reason})" if reason else name for name, reason in reasons.items())
    message = "A graph runs as %d native region(s)" + (", and in PyTorch: %s" if reasons else "%s")
    logging.getLogger("strop").info(message, regions, named, extra={"regions": regions, "left": list(reasons)})
