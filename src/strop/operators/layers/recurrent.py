"""Recurrent layers. Sequences are [time, batch, features].

A layer takes its input already projected, `linear(weights, bias)(x)`, which is one large product outside the loop.
Its other products are functions too, so that a format can make them quantised.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.tape import assume_equal, assume_shape

Function = Callable[[Value], Value]
Cell = Callable[..., Sequence[Value]]  # (projected input, *state) to the next state; the first is also the output


def over_time(
    cell: Cell, x: Value, state: Sequence[Value], reverse: bool = False, lengths: Value | None = None
) -> list[Value]:
    """The output at every time, then the last state. Past its length, a row keeps its state and outputs zeros."""
    count = x.shape[0]

    def step(i: Value, *old: Value) -> list[Value]:
        time = count - 1 - i if reverse else i
        new = list(cell(x[0] if count == 1 else p.take(x, time), *old))
        for before, after in zip(old, new):
            problem = f"a state of {list(before.shape)} does not suit a layer of {list(after.shape)}"
            assume_shape(before.shape, after.shape, problem)
        output = new[0]
        if lengths is not None:
            live = (p.cast(time, lengths.dtype) < lengths)[:, None]
            output, new = p.where(live, output, 0), [p.where(live, after, before) for before, after in zip(old, new)]
        return [*[p.reshape(after, before.shape) for before, after in zip(old, new)], output]

    *last, outputs = p.repeat(count, step, state)
    return [outputs[::-1] if reverse else outputs, *last]


def linear(weights: Value, bias: Value | None = None) -> Function:
    """The product with `weights`, which is [out, in], along the last axis."""
    matrix = p.transpose(weights, (1, 0))
    return lambda x: p.contract(x, matrix) if bias is None else p.contract(x, matrix) + bias


def rnn_cell(recur: Function, activation: Function = p.tanh) -> Cell:
    return lambda x, hidden: [activation(recur(hidden) + x)]


def gru_cell(
    recur: Function, candidate: Function | None = None, gate: Function = p.sigmoid, activation: Function = p.tanh
) -> Cell:
    """One step of a GRU. The gates are update, reset and candidate, in that order.

    `recur` gives all three, and the reset applies after it. Or it gives two, and `candidate` takes the reset state.
    """

    def cell(x: Value, hidden: Value) -> list[Value]:
        size, fed = hidden.shape[-1], recur(hidden)
        update, reset = (gate(_part(x, i, size) + _part(fed, i, size)) for i in (0, 1))
        memory = reset * _part(fed, 2, size) if candidate is None else candidate(reset * hidden)
        return [(1 - update) * activation(_part(x, 2, size) + memory) + update * hidden]

    return cell


@dataclass(frozen=True)
class LstmCell:
    """One step of an LSTM. The state is (hidden, memory).

    `gates` spells the order of the input, forget, candidate and output gates in the products. If "i" or "f" is left
    out, it is one minus the other. `peepholes` and `norms` go by the same letters; a norm comes before the activation.
    """

    recur: Function
    gates: str = "ifco"
    gate: Function = p.sigmoid
    activation: Function = p.tanh  # of the candidate
    output_activation: Function = p.tanh  # of the memory
    peepholes: Mapping[str, Value] = field(default_factory=dict)
    norms: Mapping[str, Function] = field(default_factory=dict)
    memory_clip: float = 0.0  # 0 is none
    project: Function | None = None

    def __call__(self, x: Value, hidden: Value, memory: Value) -> list[Value]:
        size, sums = memory.shape[-1], self.recur(hidden) + x
        assume_equal(sums.shape[-1], len(self.gates) * size, f"the gates of {sums.type} do not suit {memory.type}")

        def gate(name: str, seen: Value) -> Value:
            if name not in self.gates:
                return 1 - gate("f" if name == "i" else "i", seen)
            total = _part(sums, self.gates.index(name), size)
            if name in self.peepholes:
                total = total + self.peepholes[name] * seen
            if name in self.norms:
                total = self.norms[name](total)
            return self.activation(total) if name == "c" else self.gate(total)

        memory = clipped(gate("f", memory) * memory + gate("i", memory) * gate("c", memory), self.memory_clip)
        hidden = gate("o", memory) * self.output_activation(memory)
        return [hidden if self.project is None else self.project(hidden), memory]


def clipped(x: Value, limit: float) -> Value:
    """`x` within `limit` of zero, if `limit` is positive."""
    return p.clamp(x, -limit, limit) if limit > 0 else x


def _part(x: Value, index: int, size: Dim) -> Value:
    return x[..., index * size : (index + 1) * size]
