"""Operators on arrays: a call is traced and compiled the first time, and kept for calls with the same types."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir import TensorType, Value
from strop.operators.numbers.promotion import literal, peer_type
from strop.operators.tracing import trace
from strop.ops.meaning import Operator
from strop.ops.record import add_node, frozen
from strop.ops.tensors import QuantizedArray
from strop.runtime.model import Model, load

MODELS = 512  # compiled calls kept; the one used longest ago goes first
FLAT = ("n",)


class State:
    """What one streaming layer remembers between calls on arrays. Give each layer its own."""

    def __init__(self) -> None:
        self._layer: Any = None
        self._model: Model | None = None

    def reset(self) -> None:
        """Go back to zeros."""
        self._layer = self._model = None

    def _resume(self, layer: tuple[Any, ...], fresh: Model) -> Model:
        if self._model is None:
            self._layer, self._model = layer, fresh.copy()
        elif layer != self._layer:
            raise InputError(f"ops.{layer[0].name}: this state belongs to a layer with other shapes or attributes")
        return self._model


def run(operator: Operator, operands: list[Any], attrs: dict[str, Any]) -> Any:
    arrays = []
    types: list[Any] = []  # (shape, dtype, quantisation), or None for an operand left out
    for i, x in enumerate(operands):
        quantization = None
        if type(x) is not np.ndarray:
            if x is None:
                types.append(None)
                continue
            x, quantization = _as_array(operator, operands, i), getattr(x, "quantization", None)
        arrays.append(x)
        types.append((x.shape, x.dtype, quantization))
    shape = _common_shape(types) if operator.elementwise and "output_quantization" not in attrs else None
    if shape:  # one compilation serves every size
        arrays = [x.ravel() if x.ndim else x for x in arrays]
        types = [each and (each[0] and FLAT, each[1], each[2]) for each in types]
    state = None
    if operator.stateful:  # one model takes any number of rows, so that it can keep the state
        state, (rows, *rest) = attrs.pop("state", None) or State(), types[0]
        types[0] = ((*rows[:-2], "rows", *rows[-1:]), *rest)
    # Attributes' types are in the key because 1 == 1.0.
    settings = tuple([(name, frozen(attr), type(attr)) for name, attr in attrs.items()])
    layer: tuple[Any, ...] = operator, tuple(types), settings
    model, quantizations = _compiled(*layer)
    results: list[Any] = (state._resume(layer, model) if state else model).run(*arrays)
    if shape:
        results[0] = results[0].reshape(shape)
    if quantizations:
        results = [QuantizedArray(x, each) if each else x for x, each in zip(results, quantizations)]
    return operator.pack(results)


def _as_array(operator: Operator, operands: list[Any], position: int) -> np.ndarray:
    item, data = operands[position], operator.data(operands)
    if isinstance(item, Value):
        raise ModelError("graph values can be used only inside the function given to strop.trace")
    if hasattr(item, "dtype"):
        return np.asarray(item)
    try:
        return literal(item, peer_type([operands[i] for i in data]) if position in data else None)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"ops.{operator.name}: cannot use {item!r:.60} as a tensor: {error}") from error


def _common_shape(types: list[Any]) -> tuple[int, ...] | None:
    """The shape of every operand that is not a scalar, if they have one and no quantisation along an axis."""
    shape = None
    for each in types:
        if each and each[0]:
            if (shape and shape != each[0]) or (each[2] and not each[2].per_tensor):
                return None
            shape = each[0]
    return shape


@lru_cache(maxsize=MODELS)
def _compiled(operator: Operator, types: tuple[Any, ...], attrs: tuple[Any, ...]) -> tuple[Model, list[Any]]:
    """The model, and its outputs' quantisations if any has one."""

    def function(*values: Value) -> Any:
        given = iter(values)
        return add_node(operator, [each and next(given) for each in types], {name: attr for name, attr, _ in attrs})

    for _, dtype, _ in filter(None, types):
        if dtype.kind in "OSUMm":
            raise InputError(f"ops.{operator.name}: expected numbers, got an array of {dtype}")
    specs = [TensorType(dtype.newbyteorder("="), shape, each) for shape, dtype, each in filter(None, types)]
    try:
        model = load(trace(function, *specs))
    except ModelError as error:
        raise InputError(str(error)) from error
    quantizations = [spec.quantization for spec in model.outputs]
    return model, quantizations if any(quantizations) else []
