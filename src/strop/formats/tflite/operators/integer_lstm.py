"""LSTMs in integers: 8-bit weights, gates in Q3.12 before their activations and Q0.15 after, and an int16 memory.

Errors feed back through time, so "fast" rounding does the reference's arithmetic here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators import tables
from strop.formats.tflite.operators.layers import accumulate, biased, times_transposed
from strop.formats.tflite.operators.scaling import rescaled, scale_of, zero_of
from strop.ir import Node, Quantization, TensorType, Value
from strop.operators import primitives as p
from strop.operators.layers.recurrent import Cell, clipped
from strop.operators.numbers import fixed_functions
from strop.operators.numbers.fixed_functions import multiply, multiply_by_power
from strop.operators.numbers.fixed_point import divide_by_power, high_mul, quantize_multiplier, rescale, scale_twice
from strop.operators.numbers.quantized import centered, saturate
from strop.operators.replay import compute
from strop.operators.tape import rounding
from strop.operators.tensors.shapes import split

GATE_SCALE = np.float32(2**-12)


@dataclass(frozen=True)
class Weights:
    """The constants of one direction of an LSTM. Mappings go by the letters in `gates`, in that order."""

    gates: str
    input: dict[str, Value]
    recurrent: dict[str, Value]
    biases: dict[str, Value]
    norms: dict[str, Value]
    aux: dict[str, Value]
    peepholes: dict[str, Value]
    projection: Value | None
    projection_bias: Value | None

    @property
    def early_bias(self) -> Value | None:
        """The biases that go with the input's product; a normalised gate adds its own later."""
        return None if self.norms else p.concat([*self.biases.values()], 0)


def integer_layer(node: Node, weights: Weights, x: Value, hidden: Value, memory: Value) -> tuple[Value, Cell]:
    """The input's share of the gates at every time, and the cell."""
    inner = [Value(type) for type in node.attrs.get("intermediates", ())]
    if len(inner) != 5 or memory.dtype != np.int16:
        raise ModelError("an integer LSTM needs an int16 cell state, and 5 or 12 intermediate tensors")
    scales = {gate: scale_of(inner["ifco".index(gate)]) if weights.norms else GATE_SCALE for gate in weights.gates}
    product = Value(TensorType(x.dtype, (), inner[4].quantization))
    cell = _Cell(node, weights, scales, Value(hidden.type), product, scale_of(memory))
    return saturate(gate_sums(x, weights.input, weights.early_bias, scales), np.int16), cell


def gate_sums(x: Value, matrices: dict[str, Value], bias: Value | None, scales: dict[str, np.float32]) -> Value:
    """One product for all gates, each on its own scale."""
    stacked = p.annotate(p.concat([*matrices.values()], 0), Quantization(1))
    real = np.float64 if rounding() == "micro" else np.float32
    ratios = [real(scale_of(x)) * scale_of(matrix) / scales[gate] for gate, matrix in matrices.items()]
    total = accumulate(times_transposed, x, stacked, bias, wide=x.dtype == np.int16)
    return rescaled(total, np.repeat(ratios, int(stacked.shape[0]) // len(ratios)))


@dataclass(frozen=True)
class _Cell:
    """One time step of the integer LSTM.

    `state` and `product` stand for the types of the hidden state and of the output before any projection.
    """

    node: Node
    weights: Weights
    scales: dict[str, np.float32]
    state: Value
    product: Value
    memory_scale: np.float32

    @property
    def power(self) -> int:
        power = math.log2(self.memory_scale)
        if not (-15 <= round(power) <= -9 and abs(power - round(power)) < 1e-3):
            raise ModelError(f"the cell state's scale must be a power of two from 2**-15 to 2**-9, not 2**{power:.4g}")
        return round(power)

    def __call__(self, fed: Value, hidden: Value, memory: Value) -> list[Value]:
        back = gate_sums(p.annotate(hidden, self.state.quantization), self.weights.recurrent, None, self.scales)
        total = short(p.cast(fed, np.int32) + (short(back) if rounding() == "micro" else back))
        sums = dict(zip(self.weights.gates, split(total, len(self.weights.gates), -1)))
        memory = p.cast(memory, np.int32)
        forget = self._gate("f", sums, memory)
        admit = self._gate("i", sums, memory) if "i" in sums else 32767 - forget
        memory = short(_share(forget * memory, 15) + _share(admit * self._gate("c", sums, memory), 30 + self.power))
        memory = clipped(memory, clip_steps(self.node.attrs["cell_clip"], self.memory_scale, 32767))
        output = self._gate("o", sums, memory) * _curve("tanh", memory, 15 + self.power)
        return [self._output(output), p.cast(memory, np.int16)]

    def _gate(self, gate: str, sums: dict[str, Value], memory: Value) -> Value:
        total = sums[gate]
        if (peephole := self.weights.peepholes.get(gate)) is not None:
            scale = np.float32(2.0**self.power) * scale_of(peephole) / self.scales[gate]
            total = short(total + rescale(p.cast(peephole, np.int32) * memory, scale))
        if self.weights.norms:
            total = _layer_norm(total, self.weights.norms[gate], self.weights.biases[gate])
        return _curve("tanh" if gate == "c" else "logistic", total, 3)

    def _output(self, product: Value) -> Value:
        projection, dtype = self.weights.projection, self.state.dtype
        if rounding() == "micro":
            return saturate(rescale(product, 2**-30 / float(scale_of(self.state))) + zero_of(self.state), dtype)
        steps, zero = rescale(product, np.float32(2**-30 / float(scale_of(self.product)))), zero_of(self.product)
        if projection is None:
            return saturate(steps + zero, dtype)
        inner = centered(saturate(steps - zero, np.int8), -zero)  # LiteRT stores this with the zero point negated
        total = biased(times_transposed(inner, centered(projection, 0)), self.weights.projection_bias)
        steps = rescale(total, scale_of(projection) * scale_of(self.product) / scale_of(self.state))
        limit = clip_steps(self.node.attrs["proj_clip"], scale_of(self.node.output), 127)
        return clipped(saturate(steps + zero_of(self.state), dtype), limit)


def clip_steps(clip: float, scale: np.float32, most: int) -> int:
    return int(np.clip(np.float32(clip) / scale, 0, most))


def short(x: Value) -> Value:
    return p.clamp(x, -32768, 32767)


def _share(product: Value, shift: int) -> Value:
    return short(rescale(product, 2.0**-shift)) if rounding() == "micro" else divide_by_power(product, shift)


def _curve(name: str, x: Value, integer_bits: int) -> Value:
    """The logistic function or tanh in Q0.15, of int32 lanes that hold int16 values."""
    if rounding() == "micro":
        steps = p.mul_shift(x, 3 << max(integer_bits - 3, 0), max(3 - integer_bits, 0))
        return tables.tanh16(steps) if name == "tanh" else tables.sigmoid16(steps)
    upper = p.cast(p.take(_upper_half(name, integer_bits), abs(x)), np.int32)
    return p.where(x < 0, (0 if name == "tanh" else 32767) - upper, upper)


@cache
def _upper_half(name: str, integer_bits: int) -> np.ndarray:
    function = getattr(fixed_functions, name)
    return compute(lambda x: [function(x, integer_bits, 15)], np.arange(32769, dtype=np.int32))[0].astype(np.int16)


def _layer_norm(x: Value, gains: Value, bias: Value) -> Value:
    """Layer normalisation from any scale to Q3.12. The normalised values in between have 10 fraction bits."""
    count, wide = int(x.shape[-1]), p.cast(x, np.int64)
    mean = p.div(p.reduce(wide, "sum", [-1]) * 1024, count)
    variance = p.cast(p.div(p.reduce(wide * wide, "sum", [-1]) * (2**20 // count) - mean * mean, 2**20), np.int32)
    guard = max(1, int(10000 * scale_of(gains)))
    inverse, right = fixed_functions.inverse_sqrt(p.where(variance < 1, guard, variance))
    normal = divide_by_power(high_mul(1024 * x - p.cast(mean, np.int32), inverse), right)
    multiplier, shift = quantize_multiplier(scale_of(gains))
    return short(scale_twice(divide_by_power(normal * p.cast(gains, np.int32) + bias, 10), multiplier, shift + 12))


def basic_integer_step(joined: Value, weights: Value, bias: Value, memory: Value) -> list[Value]:
    """The uint8 cell with one matrix: its output, its Q4.11 memory, and its gates before their activations."""
    total = biased(times_transposed(centered(joined, 128), centered(weights)), bias)
    sums = short(rescale(total, 4096 * scale_of(bias), ties_up=True))
    admit, candidate, forget, show = (
        _curve(name, part, 3) for name, part in zip(("logistic", "tanh", "logistic", "logistic"), split(sums, 4, -1))
    )
    added = divide_by_power(multiply(admit, candidate, 15), 4)
    memory = short(added + multiply(forget, p.cast(memory, np.int32), 15))
    output = multiply(show, _curve("tanh", multiply_by_power(memory, 1, 15), 3), 15)
    return [saturate(divide_by_power(output, 8) + 128, np.uint8), p.cast(memory, np.int16), p.cast(sums, np.int16)]
