"""The backend of `torch.compile(model, backend="strop")`, which PyTorch finds by its entry point.

PyTorch makes each of Dynamo's graphs functional and reduces it to operators that strop has. It does so while Dynamo
traces, so whatever it assumes of a size is among Dynamo's guards.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import BufferAOTInput, ParamAOTInput, PlainAOTInput
from torch._guards import TracingContext

from strop.compat.torch.partition import with_regions
from strop.errors import InputError
from strop.formats.aten.composites import decompositions
from strop.runtime.options import Options
from strop.settings import Settings
from strop.simd.targets import find_target

OPTIONS = ("freeze", "precision", "target", "threads")


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `freeze` and some of `strop.load`'s. The modes are Inductor's, and change nothing."""
    if unknown := set(options or ()) - set(OPTIONS):
        raise InputError(f"the options of strop's backend are {', '.join(OPTIONS)}, not {min(unknown)!r}")
    chosen: dict[str, Any] = {"threads": torch.get_num_threads(), **(options or {})}
    if not isinstance(freeze := chosen.pop("freeze", False), bool):
        raise InputError(f"freeze must be True or False, not {freeze!r}")
    # A bad value is the caller's mistake, and no reason to leave the graph to PyTorch.
    Options(chosen["threads"], settings=Settings(chosen.get("precision", 32)))
    find_target(chosen.get("target", "host"))
    if _needs_gradients(graph):
        message = "strop leaves a graph to PyTorch: it needs gradients; for inference, call it under torch.no_grad()"
        warnings.warn(message, stacklevel=2)
        return graph.forward
    compiler = partial(_compile, freeze=freeze, options=chosen)
    tracer = aot_autograd(inference_compiler=compiler, fw_compiler=_unchanged, decompositions=decompositions())
    compiled = tracer(graph, example_inputs)
    if any(node.kwargs.get("out") is not None for node in graph.graph.nodes):
        return _eager_at_first(graph.forward, compiled)
    return compiled


def _eager_at_first(eager: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Tracing lets through an `out` of the wrong type, or one that overlaps an operand. Eager mode refuses those."""
    chosen = eager

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        results = chosen(*arguments)
        chosen = compiled
        return results

    return call


def _needs_gradients(graph: torch.fx.GraphModule) -> bool:
    examples = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    return any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in examples)


def _unchanged(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
    """For a graph whose results need no gradients, although an input that it changes does."""
    return make_boxed_func(module.forward)


def _compile(module: torch.fx.GraphModule, examples: Sequence[Any], freeze: bool, options: dict[str, Any]) -> Any:
    return make_boxed_func(with_regions(module, _weights(module), freeze, options).forward)


def _weights(module: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """The parameters and buffers that the graph does not change."""
    inputs, facts = module.graph.find_nodes(op="placeholder"), TracingContext.get().fw_metadata
    if not all(isinstance(node.meta.get("desc"), PlainAOTInput | ParamAOTInput | BufferAOTInput) for node in inputs):
        return set()  # PyTorch has merged or unpacked inputs, so its positions are not the graph's
    changed = {i for i, each in enumerate(facts.input_info) if each.mutates_data}
    return {inputs[i] for i in facts.static_input_indices if i not in changed}
