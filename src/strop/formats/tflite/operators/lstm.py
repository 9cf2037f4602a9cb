"""LSTMs: one step or a sequence, one way or both, float, dynamic-range or integer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from strop.errors import ModelError
from strop.formats.tflite.operators import hybrid
from strop.formats.tflite.operators.byte_lstm import byte_layer
from strop.formats.tflite.operators.integer_lstm import Weights, basic_integer_step, integer_layer
from strop.formats.tflite.operators.layers import activate, fused, refuse_fused
from strop.formats.tflite.operators.recurrent import Direction, both_ways, dense, keep, one_way, recall, run_cell
from strop.formats.tflite.operators.registry import typed
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers.normalization import layer_norm
from strop.operators.layers.recurrent import Cell, LstmCell, clipped, linear


@typed("LSTM", "float32 int8 uint8")
@typed("UNIDIRECTIONAL_SEQUENCE_LSTM", "float32 int8 int16")
def lstm(node: Node, *inputs: Any) -> Any:
    if node.attrs.get("kernel_type") == "BASIC":
        return _basic(node, *inputs)
    weights = _weights(inputs[1:18], inputs[20:24], ())
    return one_way(node, partial(_direction, node, weights, {18: inputs[18], 19: inputs[19]}), inputs[0])


@typed("BIDIRECTIONAL_SEQUENCE_LSTM", "float32")
def bidirectional_lstm(node: Node, *inputs: Any) -> list[Value]:
    def direction(first: int, state: int, aux: int) -> Direction:
        weights = _weights(inputs[first : first + 17], (), inputs[aux : aux + 4])
        return partial(_direction, node, weights, {i: inputs[i] for i in (state, state + 1)})

    return both_ways(node, [direction(1, 35, 40), direction(18, 37, 44)], inputs[0], inputs[39], inputs[41])


def _weights(tensors: Sequence[Any], norms: Sequence[Any], aux: Sequence[Any]) -> Weights:
    def by_gate(values: Sequence[Any], gates: str = "ifco") -> dict[str, Value]:
        return {gate: value for gate, value in zip(gates, values) if value is not None and value.size != 0}

    projection, bias = (None if value is None or value.size == 0 else value for value in tensors[15:17])
    forward, back, biases, gains, second = map(by_gate, (tensors[:4], tensors[4:8], tensors[11:15], norms, aux))
    gates, needed = "".join(forward), [back, biases, *filter(None, (gains, second))]
    if gates not in ("ifco", "fco") or any("".join(group) != gates for group in needed):
        raise ModelError("each gate needs weights, recurrent weights and a bias; only the input gate may be left out")
    return Weights(gates, forward, back, biases, gains, second, by_gate(tensors[8:11], "ifo"), projection, bias)


def _direction(node: Node, weights: Weights, state: dict[int, Value], x: Value, aux: Any, reverse: bool) -> Value:
    if x.dtype.kind != "f":
        refuse_fused(node, "TANH")
        layer = byte_layer if len(node.attrs.get("intermediates", ())) == 12 else integer_layer
        fed, cell = layer(node, weights, x, *state.values())
        return run_cell(node, cell, fed, state, reverse)
    fed = dense(node, [*weights.input.values()], weights.early_bias)(x)
    fed = fed if aux is None else fed + dense(node, [*weights.aux.values()])(aux)
    return run_cell(node, _float_cell(node, weights), fed, state, reverse)


def _float_cell(node: Node, weights: Weights) -> Cell:
    activation, recurrent = partial(activate, activation=fused(node)), [*weights.recurrent.values()]

    def diagonal(hidden: Value) -> Value:
        return p.concat([hidden * vector for vector in recurrent], -1)

    def project(hidden: Value) -> Value:
        if weights.projection is None:
            return hidden
        return clipped(dense(node, [weights.projection], weights.projection_bias)(hidden), node.attrs["proj_clip"])

    return LstmCell(
        diagonal if recurrent[0].rank == 1 else dense(node, recurrent),
        weights.gates,
        activation=activation,
        output_activation=activation,
        peepholes={gate: hybrid.real_weights(vector) for gate, vector in weights.peepholes.items()},
        norms={
            gate: partial(layer_norm, scale=scale, bias=weights.biases[gate], epsilon=1e-8)
            for gate, scale in weights.norms.items()
        },
        memory_clip=node.attrs["cell_clip"],
        project=project,
    )


def _basic(node: Node, x: Value, hidden: Value, weights: Value, bias: Value, memory: Value) -> list[Value]:
    """The older LSTM kernel, which has one matrix. It also gives its two scratch tensors."""
    refuse_fused(node, "TANH")
    if node.attrs["cell_clip"] or node.attrs["proj_clip"]:
        raise ModelError("the basic kernel has no cell_clip or proj_clip")
    hidden, memory = recall(node, 1, hidden), recall(node, 4, memory)
    joined = p.concat([x, hidden], -1)
    if x.dtype.kind == "f":
        sums = linear(weights, bias)(joined)
        hidden, memory = LstmCell(lambda _: sums, "icfo")(p.constant(0, x.dtype), hidden, memory)
    else:
        hidden, memory, sums = basic_integer_step(joined, weights, bias, memory)
    keep(node, 1, hidden)
    keep(node, 4, memory)
    return [hidden, memory, joined, sums]
