"""RNN, GRU and LSTM, as an exported program has them. States have an entry for each layer and direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from strop.errors import ModelError
from strop.formats.aten.operators.define import define
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.activations import relu
from strop.operators.layers.recurrent import Cell, LstmCell, gru_cell, linear, over_time, rnn_cell
from strop.operators.tensors import shapes


def _update_gate_first(weights: Value) -> Value:
    reset, update, candidate = shapes.split(weights, 3)
    return p.concat([update, reset, candidate], 0)


def _lstm_cell(recur: Any, projection: Value | None = None) -> Cell:
    return LstmCell(recur, "ifco", project=None if projection is None else linear(projection))


def _layers(
    make_cell: Callable[..., Cell],
    x: Value,
    initial: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    """Each layer and direction has input and recurrent weights, then perhaps their biases, then a projection."""
    if train and dropout and num_layers > 1:
        raise ModelError("dropout draws random numbers in training; call `eval()` on the module first")
    states = [initial] if isinstance(initial, Value) else initial
    params = [_update_gate_first(each) for each in params] if make_cell is gru_cell else params
    directions = 2 if bidirectional else 1
    count = len(params) // (num_layers * directions)
    x = p.transpose(x, (1, 0, 2)) if batch_first else x
    finals = []
    for layer in range(num_layers):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            forward, backward, *rest = params[i * count : (i + 1) * count]
            first_bias, second_bias, *projection = rest if has_biases else (None, None, *rest)
            cell, projected = make_cell(linear(backward, second_bias), *projection), linear(forward, first_bias)(x)
            output, *last = over_time(cell, projected, [state[i] for state in states], reverse=i % directions == 1)
            outputs.append(output)
            finals.append(last)
        x = p.concat(outputs, -1)
    return [p.transpose(x, (1, 0, 2)) if batch_first else x, *map(shapes.stack, zip(*finals))]


define(partial(_layers, _lstm_cell), "lstm.input")
define(partial(_layers, gru_cell), "gru.input")
define(partial(_layers, rnn_cell), "rnn_tanh.input")
define(partial(_layers, partial(rnn_cell, activation=relu)), "rnn_relu.input")
