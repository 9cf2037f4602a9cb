"""Random numbers from counter-based generators, in the order in which LiteRT draws them from the same seeds."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.conversion import reinterpret
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Dim, Node, Value, Variable
from strop.ir.dims import ceil_div, product, round_up
from strop.operators import primitives as p
from strop.operators import shapes
from strop.operators.tape import current

# From Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
PHILOX_FACTORS, PHILOX_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
THREEFRY_TURNS, THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def _halves(x: Value) -> list[Value]:
    return [p.cast(x, np.uint32), p.cast(x >> 32, np.uint32)]


def _philox(key: Value, counters: Value, stream: Value) -> Value:
    """Four uint32 for each uint64 counter."""
    keys, (a, b, c, d) = _halves(key), (*_halves(counters), *_halves(stream))
    for _ in range(10):
        first, second = (_halves(p.cast(x, np.uint64) * factor) for x, factor in zip((a, c), PHILOX_FACTORS))
        a, b, c, d = second[1] ^ b ^ keys[0], second[0], first[1] ^ d ^ keys[1], first[0]
        keys = [half + step for half, step in zip(keys, PHILOX_STEPS)]
    return shapes.ravel(shapes.stack([a, b, c, d], -1))


def _threefry(key: Value, counters: Value) -> Value:
    """Two uint32 for each uint64 counter."""
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ THREEFRY_PARITY)
    a, b = (half + part for half, part in zip(_halves(counters), keys))
    for group in range(1, 6):
        for turn in THREEFRY_TURNS[(group - 1) % 2]:
            a = a + b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return shapes.ravel(shapes.stack([a, b], -1))


def _draw(node: Node, count: Dim, skipped: Any = None) -> Value:
    """At least `count` uint32. The node's counter then moves past them, or by `skipped`."""
    # LiteRT keeps 32 bits of each seed.
    seeds = np.array([node.attrs["seed"], node.attrs["seed2"]], np.int64).astype(np.int32).astype(np.uint64)
    key, stream = map(p.constant, seeds if seeds.any() else np.frombuffer(os.urandom(16), np.uint64))
    counter = Variable(f"{node.name}{current().context.fresh_name()}", np.zeros((), np.uint64))
    first, blocks = p.read_state(counter), ceil_div(count, 4)
    p.write_state(counter, first + (blocks if skipped is None else skipped))
    return _philox(key, first + p.iota(blocks, np.uint64), stream)


def _uniform(bits: Value) -> Value:
    return p.bitcast(bits & 0x7FFFFF | 0x3F800000, np.float32) - 1


@builtin("RANDOM_UNIFORM", types="float32")
def uniform(node: Node, shape: Value) -> Value:
    size = product(dims := p.static_dims(shape))
    return p.reshape(_uniform(_draw(node, size)[:size]), dims)


@builtin("RANDOM_STANDARD_NORMAL", types="float32")
def standard_normal(node: Node, shape: Value) -> Value:
    """Box and Muller's method."""
    size = product(dims := p.static_dims(shape))
    numbers = _uniform(_draw(node, size))
    radius, angle = p.sqrt(-2 * p.log(p.maximum(numbers[::2], 1e-7))), numbers[1::2] * (2 * math.pi)
    return p.reshape(shapes.ravel(shapes.stack([p.sin(angle) * radius, p.cos(angle) * radius], -1))[:size], dims)


@builtin("MULTINOMIAL", types="float32")
def multinomial(node: Node, logits: Value, count: Value) -> Value:
    (batch, _), (samples,) = logits.shape, p.static_dims(count)
    bits = p.cast(_draw(node, 2 * batch * samples, batch * round_up(samples, 4) * 512), np.uint64)
    fraction = (bits[::2] & 0xFFFFF) << 32 | bits[1::2]
    drawn = p.reshape(p.cast(fraction, np.float64)[: batch * samples] * 2.0**-52, (batch, samples, 1))
    logits = p.cast(p.where(abs(logits) < np.inf, logits, -np.inf), np.float64)
    totals = p.scan(p.exp(logits - p.reduce(logits, "max", [1])), "sum", 1)[:, None]
    return p.reduce(p.cast(totals <= drawn * totals[..., -1:], node.output.dtype), "sum", [2], keepdims=False)


@builtin("STABLEHLO_RNG_BIT_GENERATOR", types="int32 uint32 int64 uint64")
def random_bits(node: Node, state: Value) -> list[Value]:
    wanted, threefry = node.outputs[1], node.attrs["algorithm"] == "THREEFRY"
    if state.dtype != np.uint64 or state.shape not in ((2,), (3,)) or wanted.dtype.itemsize not in (4, 8):
        raise ModelError(f"cannot make {wanted.type} from the state {state.type}")
    key, counter, *rest = shapes.unstack(state)
    words = wanted.size * (wanted.dtype.itemsize // 4)
    blocks = ceil_div(words, 2 if threefry else 4)
    counters = counter + p.iota(blocks, np.uint64)
    bits = (_threefry(key, counters) if threefry else _philox(key, counters, [*rest, key][0]))[:words]
    result = reinterpret(p.reshape(bits, (wanted.size, wanted.dtype.itemsize // 4)), wanted.dtype)
    return [shapes.stack([key, counter + blocks, *rest]), p.reshape(result, wanted.shape)]
