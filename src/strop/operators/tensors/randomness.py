"""Random numbers from a counter-based generator, in the order in which LiteRT draws them from the same seeds."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from strop.ir import Dim, Shape, Value, Variable
from strop.ir.dims import ceil_div, product, round_up
from strop.operators import primitives as p
from strop.operators.tensors import shapes

# From Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
PHILOX_FACTORS, PHILOX_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


@dataclass(frozen=True)
class Generator:
    """A stream of random numbers.

    `key` and `stream` are 64-bit seeds. The position is the variable `name`, so each run goes on from the last.
    Unless it is `seeded`, each load of the model starts it at a position of its own.
    """

    name: str
    key: int
    stream: int = 0
    seeded: bool = True

    def uniform(self, shape: Shape, double: bool = False) -> Value:
        """Uniform numbers from 0 up to 1, as float32 or float64."""
        size = product(shape)
        return p.reshape(_doubles(self._words(2 * size)) if double else _singles(self._words(size)), shape)

    def normal(self, shape: Shape) -> Value:
        """Normal numbers in float32, by Box and Muller's method."""
        size = product(shape)
        u, v = shapes.unstack(self.uniform((ceil_div(size, 2), 2)), 1)
        radius, angle = p.sqrt(-2 * p.log(p.maximum(u, 1e-7))), v * math.tau
        return p.reshape(_interleaved([p.sin(angle) * radius, p.cos(angle) * radius], size), shape)

    def multinomial(self, logits: Value, samples: Dim, dtype: DTypeLike) -> Value:
        """[batch, samples] classes from [batch, classes] logits. A class whose logit is not finite is never drawn."""
        batch, _ = logits.shape
        words = self._words(2 * batch * samples, skipped=batch * round_up(samples, 4) * 512)
        drawn = p.reshape(_doubles(words), (batch, samples, 1))
        logits = p.cast(p.where(abs(logits) < np.inf, logits, -np.inf), np.float64)
        totals = p.scan(p.exp(logits - p.reduce(logits, "max", [1])), "sum", 1)[:, None]
        return p.reduce(p.cast(totals <= drawn * totals[..., -1:], dtype), "sum", [2], keepdims=False)

    def _words(self, count: Dim, skipped: Dim | None = None) -> Value:
        """`count` uint32. The position then moves past them, or by `skipped` blocks of four."""
        position = Variable(self.name, np.zeros((), np.uint64), random=not self.seeded)
        first, blocks = p.read_state(position), ceil_div(count, 4)
        p.write_state(position, first + (blocks if skipped is None else skipped))
        key, stream = (p.constant(seed, np.uint64) for seed in (self.key, self.stream))
        return _interleaved(philox(key, first + p.iota(blocks, np.uint64), stream), count)


def philox(key: Value, counters: Value, stream: Value) -> list[Value]:
    """Four uint32 for each uint64 counter."""
    keys, (a, b, c, d) = words_of(key), (*words_of(counters), *words_of(stream))
    for _ in range(10):
        first, second = (words_of(p.cast(x, np.uint64) * factor) for x, factor in zip((a, c), PHILOX_FACTORS))
        a, b, c, d = second[1] ^ b ^ keys[0], second[0], first[1] ^ d ^ keys[1], first[0]
        keys = [half + step for half, step in zip(keys, PHILOX_STEPS)]
    return [a, b, c, d]


def words_of(x: Value) -> list[Value]:
    """The low and the high word of a uint64."""
    return [p.cast(x, np.uint32), p.cast(x >> 32, np.uint32)]


def _interleaved(parts: list[Value], count: Dim) -> Value:
    return shapes.slice_axis(shapes.ravel(shapes.stack(parts, -1)), 0, 0, count)


def _singles(words: Value) -> Value:
    return p.bitcast(words & 0x7FFFFF | 0x3F800000, np.float32) - 1


def _doubles(words: Value) -> Value:
    high, low = shapes.unstack(p.reshape(p.cast(words, np.uint64), (words.size // 2, 2)), 1)
    return p.cast((high & 0xFFFFF) << 32 | low, np.float64) * 2.0**-52
