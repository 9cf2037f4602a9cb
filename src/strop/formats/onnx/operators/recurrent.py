"""RNN, GRU and LSTM. Weights, biases and states have a first axis with one entry for each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from strop.formats.onnx.operators.activations import named
from strop.formats.onnx.operators.define import choice, operator
from strop.ir import Dim, Shape, Value
from strop.operators import primitives as p
from strop.operators.layers.recurrent import Cell, Function, LstmCell, clipped, gru_cell, linear, over_time, rnn_cell
from strop.operators.primitives.inner import size_up_to
from strop.operators.tape import assume_shape
from strop.operators.tensors import shapes

DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # whether each runs backwards


@dataclass
class Layer:
    """The attributes that the three operators share."""

    direction: str = "forward"
    layout: int = 0
    hidden_size: int = 0  # the weights say the same
    clip: float = 0
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()

    def run(
        self,
        build: Callable[..., tuple[Function, Cell]],
        defaults: Sequence[str],
        x: Value,
        size: Dim,
        lengths: Value | None,
        initial: Sequence[Value | None],
    ) -> list[Value]:
        """Run a recurrent layer in each of its directions.

        `build(direction, *activations)` gives the projection of the input and the cell.
        """
        backwards = choice("direction", self.direction, DIRECTIONS)
        alphas, betas, count = iter(self.activation_alpha), iter(self.activation_beta), len(defaults)
        functions = [named(name, alphas, betas) for name in self.activations or [*defaults] * len(backwards)]
        x = self._swapped(x)
        steps, batch, _ = x.shape
        shape = (len(backwards), batch, size)
        states = [p.full(shape, 0, x.dtype) if s is None else _exactly(self._swapped(s), shape) for s in initial]
        if lengths is not None:
            p.check((lengths >= 0) & (lengths <= steps), "a sequence length is out of range")
            longest = size_up_to(p.reduce(lengths, "max"), steps, least=1) if steps != 0 else 0
            x = shapes.slice_axis(x, 0, 0, longest)
        results = []
        for i, reverse in enumerate(backwards):
            project, cell = build(i, *functions[i * count : (i + 1) * count])
            results.append(over_time(cell, project(x), [state[i] for state in states], reverse, lengths))
        outputs, *last = zip(*results)
        finals = [shapes.stack(each) for each in last]
        if lengths is not None:
            finals = [p.where(lengths[:, None] > 0, final, 0) for final in finals]
        every = shapes.pad_axis(shapes.stack(outputs, 1), 0, 0, steps - x.shape[0])
        return [shapes.moveaxis(every, 2, 0 if self.layout else 2), *map(self._swapped, finals)]

    def limited(self, activation: Function) -> Function:
        return lambda x: activation(clipped(x, self.clip))

    def _swapped(self, x: Value) -> Value:
        return p.transpose(x, (1, 0, 2)) if self.layout else x


@operator
def RNN(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    layer = Layer(**attrs)

    def build(i: int, activation: Function) -> tuple[Function, Cell]:
        return linear(w[i], _joint(bias, i)), rnn_cell(linear(r[i]), layer.limited(activation))

    return layer.run(build, ["Tanh"], x, r.shape[2], lengths, [hidden])


@operator
def GRU(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> list[Value]:
    layer, size = Layer(**attrs), r.shape[2]

    def build(i: int, gate: Function, activation: Function) -> tuple[Function, Cell]:
        functions = layer.limited(gate), layer.limited(activation)
        if linear_before_reset:
            before, after = (None, None) if bias is None else shapes.split(bias[i], 2)
            return linear(w[i], before), gru_cell(linear(r[i], after), None, *functions)
        gates, candidate = map(linear, shapes.split(r[i], [2 * size, size]))
        return linear(w[i], _joint(bias, i)), gru_cell(gates, candidate, *functions)

    return layer.run(build, ["Sigmoid", "Tanh"], x, size, lengths, [hidden])


@operator
def LSTM(x: Value, w: Value, r: Value, *rest: Value | None, **attrs: Any) -> list[Value]:
    return lstm(x, lambda i: (linear(w[i]), linear(r[i])), r.shape[2], *rest, **attrs)


def lstm(
    x: Value,
    products: Callable[[int], tuple[Function, Function]],
    size: Dim,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> list[Value]:
    """Run an LSTM layer.

    `products(direction)` gives the products with the input weights and with the recurrent ones.
    """
    layer = Layer(**attrs)

    def build(i: int, gate: Function, activation: Function, output_activation: Function) -> tuple[Function, Cell]:
        (project, recur), offset = products(i), _joint(bias, i)
        seen = {} if peepholes is None else dict(zip("iof", shapes.split(peepholes[i], 3)))
        gates = "io-c" if input_forget else "iofc"  # a coupled forget gate still has its place in the weights
        cell = LstmCell(recur, gates, layer.limited(gate), layer.limited(activation), output_activation, seen)
        return (project if offset is None else lambda x: project(x) + offset), cell

    return layer.run(build, ["Sigmoid", "Tanh", "Tanh"], x, size, lengths, [hidden, memory])


def _joint(bias: Value | None, direction: int) -> Value | None:
    """The input and recurrent biases as one."""
    return None if bias is None else p.add(*shapes.split(bias[direction], 2))


def _exactly(state: Value, shape: Shape) -> Value:
    assume_shape(state.shape, shape, f"needs an initial state of {list(shape)}, not {list(state.shape)}")
    return p.reshape(state, shape)
