"""Plain recurrent layers and SVDF, and the handling of state and time that LSTMs share with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.formats.tflite.operators import hybrid
from strop.formats.tflite.operators.layers import accumulate, activate, biased, fused, refuse_fused, times_transposed
from strop.formats.tflite.operators.registry import typed
from strop.formats.tflite.operators.scaling import product_scale, requantize, steps_of, zero_of
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers.recurrent import Cell, Function, over_time, rnn_cell
from strop.operators.numbers.fixed_point import rescale
from strop.operators.numbers.quantized import saturate

# (input, auxiliary input, backwards) to the output, all with time first
Direction = Callable[[Value, Any, bool], Value]


def recall(node: Node, position: int, given: Value) -> Value:
    """The contents of the variable tensor that is this input; or the input itself, if it is no variable."""
    variable = node.attrs.get("variables", {}).get(position)
    return given if variable is None else p.annotate(p.read_state(variable), given.quantization)


def keep(node: Node, position: int, value: Value) -> None:
    if variable := node.attrs.get("variables", {}).get(position):
        p.write_state(variable, value)


def run_cell(node: Node, cell: Cell, x: Value, state: dict[int, Value], reverse: bool = False) -> Value:
    """The output at every time. `state` is by input position, and those variables get the last state."""
    rows = [p.reshape(recall(node, position, value), (x.shape[1], -1)) for position, value in state.items()]
    outputs, *last = over_time(cell, x, rows, reverse)
    for position, value in zip(state, last):
        keep(node, position, value)
    return outputs


def time_first(node: Node, x: Any) -> Any:
    """A sequence as [time, batch, features], or back from that; a single step has no time axis in the file."""
    if x is None or node.attrs.get("time_major", True):
        return x
    return p.annotate(p.transpose(x, (1, 0, 2)), x.quantization)


def one_way(node: Node, direction: Direction, x: Value) -> Value:
    if x.rank == 2:
        return direction(p.annotate(x[None], x.quantization), None, False)[0]
    return time_first(node, direction(time_first(node, x), None, False))


def both_ways(node: Node, directions: Sequence[Direction], x: Value, aux: Any, aux_weights: Any) -> list[Value]:
    """Run a bidirectional layer.

    An auxiliary input without weights of its own is the input of the backward direction.
    """
    x, aux = time_first(node, x), time_first(node, None if aux is None or aux.size == 0 else aux)
    inputs = [(x, None), (aux, None)] if aux is not None and aux_weights is None else [(x, aux)] * 2
    outputs = [time_first(node, run(*pair, reverse)) for run, pair, reverse in zip(directions, inputs, (False, True))]
    return [p.concat(outputs, -1)] if node.attrs["merge_outputs"] else outputs


def dense(node: Node, weights: Sequence[Value], bias: Value | None = None) -> Function:
    return hybrid.dense(weights, bias, node.attrs["asymmetric_quantize_inputs"])


def _rnn(node: Node, inputs: Sequence[Any], first: int, aux_weights: Any, x: Value, aux: Any, reverse: bool) -> Value:
    weights, recurrent, bias, hidden = inputs[first : first + 4]
    fed = dense(node, [weights], bias)(x)
    fed = fed if aux is None else fed + dense(node, [aux_weights])(aux)
    cell = rnn_cell(dense(node, [recurrent]), partial(activate, activation=fused(node)))
    return run_cell(node, cell, fed, {first + 3: hidden}, reverse)


@typed("RNN", "float32")
@typed("UNIDIRECTIONAL_SEQUENCE_RNN", "float32")
def rnn(node: Node, *inputs: Any) -> Value:
    return one_way(node, partial(_rnn, node, inputs, 1, None), inputs[0])


@typed("BIDIRECTIONAL_SEQUENCE_RNN", "float32")
def bidirectional_rnn(node: Node, *inputs: Any) -> list[Value]:
    aux, *aux_weights = (*inputs[9:], None, None, None)[:3]
    directions = [partial(_rnn, node, inputs, first, weights) for first, weights in zip((1, 5), aux_weights)]
    return both_ways(node, directions, inputs[0], aux, aux_weights[0])


@typed("SVDF", "float32 int8")
def svdf(node: Node, x: Value, features: Value, times: Value, bias: Value | None, state: Value) -> Value:
    """A singular value decomposition filter.

    Each filter remembers its last few responses, and `rank` filters, weighted over time, sum to a unit.
    """
    (filters, memory), rank, batch = times.shape, node.attrs["rank"], x.shape[0]
    if x.dtype.kind == "f":
        newest = dense(node, [features])(x)
    else:
        total = accumulate(times_transposed, x, features, None)
        steps = rescale(total, product_scale(x, features, state))
        newest = saturate(steps, state.dtype) + zero_of(state)
    history = p.concat([p.reshape(recall(node, 4, state), (batch, filters, memory))[..., 1:], newest[..., None]], -1)
    keep(node, 4, history)

    def units(terms: Value) -> Value:
        return biased(p.reduce(p.reshape(terms, (batch, filters // rank, rank * memory)), "sum", [-1], False), bias)

    if x.dtype.kind == "f":
        return activate(units(history * hybrid.real_weights(times)), fused(node))
    total = units(steps_of(p.annotate(history, state.quantization)) * p.cast(times, np.int32))
    # LiteRT asks for a RELU here but leaves it to the output's range.
    refuse_fused(node, "RELU")
    return requantize(total, product_scale(state, times, node.output), node.output)
