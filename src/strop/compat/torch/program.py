"""An exported graph, with a model for each set of weights that it has been called with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from strop.compat.rewrites import Frozen
from strop.compat.torch.exporting import Exportable, example
from strop.compat.torch.tensors import stamp, to_array, to_tensor
from strop.runtime.model import Model, load
from strop.runtime.source import Source

SETS_OF_WEIGHTS = 4  # so many are compiled in; any others are read as inputs, which is slower but needs no compiling


class Program:
    def __init__(
        self, exportable: Exportable, arguments: Sequence[Any], outputs: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        """`outputs` are PyTorch's for these `arguments`, and show the order of each one's axes in memory."""
        self.source, self.options, self.fed = Source.open(exportable.export(arguments)), options, exportable.fed
        self.weights = [i for i in self.fed if _is_weight(exportable.places[i], arguments[i])]
        self.others = [i for i in self.fed if i not in self.weights]
        self.orders = [None if each.is_contiguous() else each.dim_order() for each in outputs]
        self.models: dict[Any, Model] = {}  # by the weights' stamps; under `None`, the one that takes them as inputs

    def run(self, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        key: Any = tuple([stamp(arguments[i]) for i in self.weights])
        if key not in self.models and len(self.models) >= SETS_OF_WEIGHTS:
            key = None
        if (model := self.models.get(key)) is None:
            frozen = {self.fed.index(i): to_array(arguments[i]) for i in self.weights} if key else {}
            model = self.models[key] = load(self.source.rewritten(Frozen(frozen)), **self.options)
        fed = [arguments[i] for i in (self.fed if key is None else self.others)]
        results = model.run(*[to_array(each) if isinstance(each, torch.Tensor) else np.array(each) for each in fed])
        return tuple([_laid_out(to_tensor(result), order) for result, order in zip(results, self.orders, strict=True)])


def _is_weight(node: torch.fx.Node, value: Any) -> bool:
    """A parameter or a buffer. An embedding table is as quick to read where it lies."""
    held = isinstance(value, torch.nn.Parameter) or "held" in node.meta
    held = held or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    fixed = held and all(isinstance(size, int) for size in example(node).shape)
    return bool(fixed) and any(user.target is not torch.nn.functional.embedding for user in node.users)


def _laid_out(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    return tensor if order is None else torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
