"""What the networks of all checkpoints share: their inputs, their linear layers and their activations.

A decoder's graph is one pass over the new tokens of several sequences:

    (tokens[n, COLUMNS], table[rows, columns], last[sequences], pools...) -> (logits[sequences, vocabulary], pools...)

`last` is the row of each sequence's last token. Each layer has a pool; `paged_attention` describes those and the table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.generation.checkpoints.tensors import Matrix, Tensor, Tensors, joined
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import activations, paged_attention
from strop.operators.tape import current
from strop.operators.tensors import shapes

# The columns of `tokens`. SEQUENCE and SOURCE are rows of the table: the token's own, and that of its encoder's keys
# and values. IS_LONG says which of a `Rope`'s frequencies its sequence takes.
TOKEN, SLOT, POSITION, SEQUENCE, IS_LONG, SOURCE, SOURCE_LENGTH = range(COLUMNS := 7)
STEP_SPECS = [(("tokens", COLUMNS), np.int32), (("rows", "columns"), np.int32), (("sequences",), np.int32)]
HEAD_BITS = 8  # for the embedding and the head, whose errors reach the logits undiluted


def _silu(x: Value) -> Value:
    return x * p.sigmoid(x)


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": _silu,
    "swish": _silu,
    "relu": activations.relu,
    "gelu": activations.gelu,
    "gelu_new": partial(activations.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(activations.gelu, approximate=True),
}


def activation_called(name: Any) -> Callable[[Value], Value]:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def pool_specs(layers: int, heads: int, depth: int, half: bool) -> list[Any]:
    return [(paged_attention.pool_shape("pages", heads, depth), np.float16 if half else np.float32)] * layers


def causal_spans(tokens: Value, window: int | None = None) -> Value:
    end = tokens[:, POSITION] + 1
    return shapes.stack([tokens[:, SEQUENCE], p.maximum(end - window, 0) if window else end * 0, end], 1)


def name_nodes(name: str) -> None:
    """Profiles and errors show this name for the nodes that follow."""
    current().context.layer = name


class Layers:
    """Layers on [tokens, features], by the names of their tensors. `bits` is for weights that are floats."""

    def __init__(self, tensors: Tensors, bits: int | None) -> None:
        self.tensors, self.bits = tensors, bits

    def vector(self, name: str, x: Value) -> Value:
        return self.tensors.get(name, int(x.shape[-1])).floats()

    def vocabulary(self, name: str, width: int, size: int | None = None) -> Matrix:
        """An embedding or a head."""
        return self.tensors.get(f"{name}.weight", size, width).matrix(self.bits and HEAD_BITS)

    def linear(self, x: Value, name: str, outputs: int | None = None) -> Value:
        return self.biased(self.product(x, name, self.tensors.get(f"{name}.weight", outputs, int(x.shape[1]))), name)

    def side_by_side(self, x: Value, outputs: dict[str, int]) -> Sequence[Value]:
        """Several linear layers, as one product if their weights are stored alike, so that threads meet only once."""
        parts = {name: self.tensors.get(f"{name}.weight", count, int(x.shape[1])) for name, count in outputs.items()}
        if not (whole := joined(list(parts.values()))):
            return [self.biased(self.product(x, name, tensor), name) for name, tensor in parts.items()]
        y = self.product(x, next(iter(parts)), whole)
        if any(f"{name}.bias" in self.tensors for name in outputs):
            y += p.concat([self.biased(p.constant(np.zeros(n, np.float32)), name) for name, n in outputs.items()], 0)
        return shapes.split(y, outputs.values(), 1)

    def product(self, x: Value, name: str, weights: Tensor) -> Value:
        name_nodes(name)
        return weights.matrix(self.bits)(x)

    def biased(self, x: Value, name: str) -> Value:
        return x + self.vector(f"{name}.bias", x) if f"{name}.bias" in self.tensors else x
