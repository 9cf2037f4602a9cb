"""One of Dynamo's graphs as an ONNX model whose inputs are all its arguments, weights included."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch

from strop.formats.objects import onnx_bytes


class Exportable(torch.nn.Module):
    """Dynamo passes each size that varies as an argument. Here it is read from a tensor that has it."""

    def __init__(self, graph: torch.fx.GraphModule, floats: Mapping[int, float]) -> None:
        """`floats` are the values of arguments that are to be constants."""
        super().__init__()
        self.graph, self.floats, self.places = graph, floats, graph.graph.find_nodes(op="placeholder")
        self.examples = [example(node) for node in self.places]
        tensors = [(i, each) for i, each in enumerate(self.examples) if isinstance(each, torch.Tensor)]
        axes = {str(size): ("size", i, axis) for i, each in tensors for axis, size in enumerate(each.shape)}
        strides = {str(size): ("stride", i, axis) for i, each in tensors for axis, size in enumerate(each.stride())}
        known = strides | axes
        self.sizes = {
            i: known[str(each)]
            for i, each in enumerate(self.examples)
            if isinstance(each, torch.SymInt) and str(each) in known
        }
        self.fed = [i for i in range(len(self.examples)) if i not in self.sizes and i not in floats]

    def forward(self, *fed: Any) -> Any:
        arguments = dict(zip(self.fed, fed))
        arguments |= {i: getattr(arguments[owner], kind)(axis) for i, (kind, owner, axis) in self.sizes.items()}
        arguments |= {i: SimpleNamespace(item=lambda value=value: value) for i, value in self.floats.items()}
        return self.graph(*[arguments[i] for i in range(len(arguments))])

    def export(self, arguments: Sequence[Any]) -> bytes:
        fed = [arguments[i] for i in self.fed]
        copies = tuple(_blank(each) if isinstance(each, torch.Tensor) else each for each in fed)
        varying = tuple(_varying(self.examples[i]) for i in self.fed)
        with torch.no_grad():
            program = torch.export.export(self, copies, dynamic_shapes=(varying,) if fed else None, strict=False)
        return onnx_bytes(program)


def lift_attributes(graph: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, list[torch.Tensor]]:
    """A copy whose first arguments are the tensors that the graph holds, and those. Dynamo holds frozen weights."""
    graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    held = {node: attrgetter(node.target)(graph) for node in graph.graph.find_nodes(op="get_attr")}
    held = {node: value for node, value in held.items() if isinstance(value, torch.Tensor)}
    for node, value in reversed(held.items()):
        with graph.graph.inserting_before():
            argument = graph.graph.placeholder(f"held_{node.name}")
        argument.meta = node.meta | {"example_value": value, "held": True}
        node.replace_all_uses_with(argument)
        graph.graph.erase_node(node)
    return torch.fx.GraphModule(graph, graph.graph), list(held.values())


def example(node: torch.fx.Node) -> Any:
    """The fake tensor, or the symbol, that Dynamo traced with."""
    return node.meta.get("example_value")


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    """The exporter reads no elements, and would take two views of one tensor for the same input."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _varying(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {axis: torch.export.Dim.AUTO for axis, size in enumerate(value.shape) if isinstance(size, torch.SymInt)}
    return torch.export.Dim.AUTO if isinstance(value, torch.SymInt) else None
