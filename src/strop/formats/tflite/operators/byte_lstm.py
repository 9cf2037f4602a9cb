"""The integer LSTM with 8-bit gates: each product passes through int8, and norms and activations are in float32."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.integer_lstm import Weights, clip_steps, gate_sums, short
from strop.formats.tflite.operators.layers import accumulate, times_transposed
from strop.formats.tflite.operators.scaling import rescaled, scale_of, zero_of
from strop.formats.tflite.operators.tables import stepwise_sigmoid
from strop.ir import Node, Quantization, TensorType, Value
from strop.operators import primitives as p
from strop.operators.layers.recurrent import Cell, Function, clipped
from strop.operators.numbers.fixed_point import divide_by_power, rescale
from strop.operators.numbers.quantized import saturate
from strop.operators.tensors.shapes import split

UNIT = np.float32(2**-15)  # of the memory and of the gates


def byte_layer(node: Node, weights: Weights, x: Value, hidden: Value, memory: Value) -> tuple[Value, Cell]:
    """The input's share of the gates at every time, and the cell."""
    if weights.gates != "fco" or weights.peepholes:
        raise ModelError("an LSTM with 8-bit gates has no input gate and no peepholes")
    if weights.projection is None or not weights.norms or scale_of(memory) != UNIT:
        raise ModelError("an LSTM with 8-bit gates needs a projection, layer normalisation and a cell scale of 2**-15")
    return _shares(node, x, weights.input, 1), _Cell(node, weights, weights.projection, Value(hidden.type))


def _shares(node: Node, x: Value, matrices: dict[str, Value], position: int) -> Value:
    """One product's share of the gates' sums.

    Each of the four gates has three intermediate tensors: its sum, then the input's product and the state's.
    """
    inner = [Value(TensorType(np.int8, (), type.quantization)) for type in node.attrs["intermediates"][3:]]
    sums, products = inner[::3], inner[position::3]
    totals = split(gate_sums(x, matrices, None, dict(zip(matrices, map(scale_of, products)))), 3, -1)
    held = [p.clamp(total, -128 - zero_of(y), 127 - zero_of(y)) for total, y in zip(totals, products)]
    return p.concat([rescale(steps, scale_of(y) / scale_of(z)) for steps, y, z in zip(held, products, sums)], -1)


@dataclass(frozen=True)
class _Cell:
    """One time step of the 8-bit LSTM. `state` stands for the type of the hidden state."""

    node: Node
    weights: Weights
    projection: Value
    state: Value

    def __call__(self, fed: Value, hidden: Value, memory: Value) -> list[Value]:
        back = _shares(self.node, p.annotate(hidden, self.state.quantization), self.weights.recurrent, 2)
        forget, candidate, show = map(self._gate, "fco", split(short(fed + back), 3, -1))
        kept, added = forget * p.cast(memory, np.int32), (32767 - forget) * candidate
        memory = short(divide_by_power(kept, 15) + divide_by_power(added, 15))
        if (clip := self.node.attrs["cell_clip"]) < 1:
            memory = clipped(memory, clip_steps(clip, UNIT, 32767))
        return [self._output(divide_by_power(show * _curve(p.tanh, memory, 15), 15)), p.cast(memory, np.int16)]

    def _gate(self, gate: str, total: Value) -> Value:
        normal = _layer_norm(total, self.weights.norms[gate], self.weights.biases[gate])
        return _curve(p.tanh if gate == "c" else stepwise_sigmoid, normal, 12)

    def _output(self, product: Value) -> Value:
        product = p.annotate(p.cast(product, np.int16), Quantization(UNIT))
        total = accumulate(times_transposed, product, self.projection, self.weights.projection_bias, wide=True)
        steps = rescaled(total, scale_of(self.projection) * UNIT / scale_of(self.state))
        limit = clip_steps(self.node.attrs["proj_clip"], scale_of(self.node.output), 127)
        return clipped(saturate(steps + zero_of(self.state), np.int8), limit)


def _layer_norm(x: Value, gains: Value, bias: Value) -> Value:
    """Layer normalisation from any scale to Q3.12. It sums integers, so their order cannot change the result."""
    wide, scale = p.cast(x, np.int64), scale_of(gains)
    mean, square = (p.cast(p.reduce(terms, "sum", [-1]), np.float32) / x.shape[-1] for terms in (wide, wide * wide))
    variance = square - mean * mean
    normal = (p.cast(x, np.float32) - mean) * p.where(variance > 0, 1 / p.sqrt(variance), 1e4)
    result = normal * p.cast(gains, np.float32) * scale + p.cast(bias, np.float32) * (scale / 1024)
    return short(p.cast(p.round_half_away(result * 4096), np.int32))


def _curve(function: Function, x: Value, bits: int) -> Value:
    """A function truncated to Q0.15, of int32 lanes that hold int16 values with this many fraction bits."""
    real = p.cast(p.iota(2**16) - 2**15, np.float32) * 2.0**-bits
    return p.take(short(p.cast(function(real) / UNIT, np.int32)), x + 2**15)
