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
    return aot_autograd(fw_compiler=compiler, decompositions=decompositions())(graph, example_inputs)


def _needs_gradients(graph: torch.fx.GraphModule) -> bool:
    examples = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    return any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in examples)


def _compile(module: torch.fx.GraphModule, examples: Sequence[Any], freeze: bool, options: dict[str, Any]) -> Any:
    return make_boxed_func(with_regions(module, _weights(module), freeze, options).forward)


def _weights(module: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """The parameters and buffers that the graph does not change."""
    inputs, facts = module.graph.find_nodes(op="placeholder"), TracingContext.get().fw_metadata
    changed = {i for i, each in enumerate(facts.input_info) if each.mutates_data}
    return {inputs[i] for i in facts.static_input_indices if i < len(inputs) and i not in changed}
