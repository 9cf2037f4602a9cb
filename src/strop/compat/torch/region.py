"""One of Dynamo's graphs: compiled at its first call, or left to PyTorch."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from strop.compat.torch.exporting import Exportable, example
from strop.compat.torch.program import Program
from strop.errors import InputError, ModelError


class Region:
    """Dynamo may pass a Python float, such as a norm's epsilon, as a tensor. It is a constant until it changes."""

    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.graph, self.options, self.lock, self.left = graph, options, threading.Lock(), False
        places = enumerate(graph.graph.find_nodes(op="placeholder"))
        self.floats = [i for i, node in places if node.users and all(user.target == "item" for user in node.users)]
        self.compiled: tuple[dict[int, float], Program] | None = None
        if reason := _obstacle(graph, examples):
            self._leave(reason)

    def run(self, *arguments: Any) -> Any:
        if not self.left and (program := self._program(arguments)) is None:
            with self.lock:
                if not self.left and (program := self._program(arguments)) is None:
                    return self._first_run(arguments)
        if self.left or program is None:
            return self.graph(*arguments)
        try:
            return program.run(arguments)
        except (InputError, ModelError) as error:
            results = self.graph(*arguments)  # which raises PyTorch's own error, if the inputs are at fault
            self._leave(str(error))
            return results

    def _program(self, arguments: Sequence[Any]) -> Program | None:
        floats, program = self.compiled or ({}, None)
        return program if all(arguments[i].item() == value for i, value in floats.items()) else None

    def _first_run(self, arguments: Sequence[Any]) -> Any:
        """PyTorch runs it too, which shows what an ONNX model cannot say: effects, shared memory and layouts."""
        floats = self.compiled[0] if self.compiled else {i: arguments[i].item() for i in self.floats}
        floats = {i: value for i, value in floats.items() if arguments[i].item() == value}
        before = _modes()
        expected = self.graph(*arguments)
        try:
            if _modes() != before:
                raise ModelError("it draws random numbers, or changes a mode of PyTorch's")
            _check_outputs(expected, arguments)
            program = Program(Exportable(self.graph, floats), arguments, expected, self.options)
            results = program.run(arguments)
            if [(each.dtype, each.shape) for each in results] != [(each.dtype, each.shape) for each in expected]:
                raise ModelError("the exported model gives other types or shapes")
        except Exception as error:  # the exporter raises errors of every kind
            self._leave(str(error).strip().partition("\n")[0])
            return expected
        self.compiled = floats, program
        return results

    def _leave(self, reason: str) -> None:
        self.left, self.compiled = True, None
        warnings.warn(f"strop leaves a graph to PyTorch: {reason}", stacklevel=2)


def _obstacle(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> str | None:
    outputs = [example(node) for node in graph.graph.output_node().all_input_nodes]
    if any(isinstance(each, torch.Tensor) and each.requires_grad for each in outputs):
        return "it needs gradients; for inference, call it under torch.no_grad()"
    if graph.graph.find_nodes(op="call_module"):
        return "it calls a module that Dynamo did not trace, whose weights could change unseen"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on; for fewer bits, pass options={'precision': 16}"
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
