"""One of Dynamo's graphs: compiled at its first call, or left to PyTorch."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from strop.compat.torch.exporting import Exportable, example
from strop.compat.torch.tensors import stamp, to_array, to_tensor
from strop.compat.variants import Frozen
from strop.errors import InputError, ModelError
from strop.runtime.model import Model, load
from strop.runtime.source import Source

SETS_OF_WEIGHTS = 4  # so many are compiled in; any others are read as inputs, which is slower but needs no compiling


class Region:
    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.graph, self.options, self.exportable = graph, options, Exportable(graph)
        nodes = graph.graph.find_nodes(op="placeholder")
        self.weights = [i for i in self.exportable.fed if _is_weight(nodes[i], examples[i])]
        self.others = [i for i in self.exportable.fed if i not in self.weights]
        self.models: dict[Any, Model] = {}  # by the weights' stamps; under `None`, the one that takes them as inputs
        self.source: Source | None = None
        self.orders: list[tuple[int, ...] | None] = []  # of the axes in memory, for outputs that are not contiguous
        self.lock, self.left = threading.Lock(), False
        if reason := _obstacle(graph, examples):
            self._leave(reason)

    def run(self, *arguments: Any) -> Any:
        if self.source is None and not self.left:
            with self.lock:
                if self.source is None and not self.left:
                    return self._first_run(arguments)
        if self.left:
            return self.graph(*arguments)
        try:
            results = self._compute(self.source, arguments)
        except (InputError, ModelError) as error:
            results = self.graph(*arguments)  # which raises PyTorch's own error, if the inputs are at fault
            self._leave(str(error))
            return results
        return tuple([_laid_out(result, order) for result, order in zip(results, self.orders)])

    def _first_run(self, arguments: Sequence[Any]) -> Any:
        """PyTorch runs it too, which shows what an ONNX model cannot say: effects, shared memory and layouts."""
        before = _modes()
        expected = self.graph(*arguments)
        try:
            if _modes() != before:
                raise ModelError("it draws random numbers, or changes a mode of PyTorch's")
            _check_outputs(expected, arguments)
            source = Source.open(self.exportable.export(arguments))
            results = self._compute(source, arguments)
            if [(each.dtype, each.shape) for each in results] != [(each.dtype, each.shape) for each in expected]:
                raise ModelError("the exported model gives other types or shapes")
        except Exception as error:  # the exporter raises errors of every kind
            self._leave(str(error).strip().partition("\n")[0])
            return expected
        self.orders = [None if each.is_contiguous() else each.dim_order() for each in expected]
        self.source = source
        return tuple([_laid_out(result, order) for result, order in zip(results, self.orders)])

    def _compute(self, source: Any, arguments: Sequence[Any]) -> list[torch.Tensor]:
        key: Any = tuple([stamp(arguments[i]) for i in self.weights])
        if key not in self.models and len(self.models) >= SETS_OF_WEIGHTS:
            key = None
        if key not in self.models:
            places = self.exportable.fed
            frozen = {places.index(i): to_array(arguments[i]) for i in self.weights} if key else {}
            self.models[key] = load(source.rewritten(Frozen(frozen)), **self.options)
        fed = [arguments[i] for i in (self.exportable.fed if key is None else self.others)]
        arrays = [to_array(each) if isinstance(each, torch.Tensor) else np.array(each) for each in fed]
        return [to_tensor(array) for array in self.models[key].run(*arrays)]

    def _leave(self, reason: str) -> None:
        self.left, self.models = True, {}
        warnings.warn(f"strop leaves a graph to PyTorch: {reason}", stacklevel=2)


def _is_weight(node: torch.fx.Node, value: Any) -> bool:
    """A parameter or a buffer. An embedding table is as quick to read where it lies."""
    held = isinstance(value, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    fixed = held and all(isinstance(size, int) for size in example(node).shape)
    return bool(fixed) and any(user.target is not torch.nn.functional.embedding for user in node.users)


def _obstacle(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> str | None:
    outputs = [example(node) for node in graph.graph.output_node().all_input_nodes]
    if any(isinstance(each, torch.Tensor) and each.requires_grad for each in outputs):
        return "it needs gradients; for inference, call it under torch.no_grad()"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    for each in examples:
        plain = type(each) in (torch.Tensor, torch.nn.Parameter)
        if isinstance(each, torch.Tensor) and not (plain and each.is_cpu and each.layout == torch.strided):
            return "it takes a tensor that is not a plain one on the CPU"
    return None


def _modes() -> tuple[Any, ...]:
    state = torch.get_rng_state().numpy().tobytes()
    return state, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")


def _check_outputs(outputs: Sequence[Any], arguments: Sequence[Any]) -> None:
    if not all(isinstance(each, torch.Tensor) and each.is_cpu for each in outputs):
        raise ModelError("it returns something other than tensors on the CPU")
    seen = {id(each.untyped_storage()) for each in arguments if isinstance(each, torch.Tensor)}
    for each in outputs:
        if id(each.untyped_storage()) in seen:
            raise ModelError("it returns a view of an input or of another output")
        seen.add(id(each.untyped_storage()))


def _laid_out(tensor: torch.Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    return tensor if order is None else torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
