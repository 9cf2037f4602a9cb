"""The random operators, which give LiteRT's numbers for the same seeds."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.ir import Node, Value
from strop.ir.dims import ceil_div
from strop.operators import primitives as p
from strop.operators.numbers.reinterpret import reinterpret
from strop.operators.tape import SideTable, current
from strop.operators.tensors import shapes
from strop.operators.tensors.randomness import Generator, philox, words_of

# From Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
THREEFRY_TURNS, THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def _threefry(key: Value, counters: Value) -> list[Value]:
    """The Threefry generator, which gives two uint32 for each uint64 counter."""
    keys = words_of(key)
    keys.append(keys[0] ^ keys[1] ^ THREEFRY_PARITY)
    a, b = (half + part for half, part in zip(words_of(counters), keys))
    for group in range(1, 6):
        for turn in THREEFRY_TURNS[(group - 1) % 2]:
            a = a + b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return [a, b]


GENERATORS = SideTable(dict[Node, Generator])


def _generator(node: Node) -> Generator:
    # LiteRT keeps 32 bits of each seed.
    seeds = np.array([node.attrs["seed"], node.attrs["seed2"]], np.int64).astype(np.int32).astype(np.uint64)
    key, stream = seeds.tolist()
    # An unrolled loop meets the node again, and must go on with the same generator.
    context = current().context
    return GENERATORS.get().setdefault(
        node, Generator(f"{node.name}{context.fresh_name()}", key, stream, bool(seeds.any()))
    )


@builtin("RANDOM_UNIFORM", types="float32")
def uniform(node: Node, shape: Value) -> Value:
    return _generator(node).uniform(tuple(p.static_dims(shape)))


@builtin("RANDOM_STANDARD_NORMAL", types="float32")
def standard_normal(node: Node, shape: Value) -> Value:
    return _generator(node).normal(tuple(p.static_dims(shape)))


@builtin("MULTINOMIAL", types="float32")
def multinomial(node: Node, logits: Value, count: Value) -> Value:
    (samples,) = p.static_dims(count)
    return _generator(node).multinomial(logits, samples, node.output.dtype)


@builtin("STABLEHLO_RNG_BIT_GENERATOR", types="int32 uint32 int64 uint64")
def random_bits(node: Node, state: Value) -> list[Value]:
    wanted, threefry = node.outputs[1], node.attrs["algorithm"] == "THREEFRY"
    if state.dtype != np.uint64 or state.shape not in ((2,), (3,)) or wanted.dtype.itemsize not in (4, 8):
        raise ModelError(f"cannot make {wanted.type} from the state {state.type}")
    key, counter, *rest = shapes.unstack(state)
    words = wanted.size * (wanted.dtype.itemsize // 4)
    blocks = ceil_div(words, 2 if threefry else 4)
    counters = counter + p.iota(blocks, np.uint64)
    parts = _threefry(key, counters) if threefry else philox(key, counters, [*rest, key][0])
    bits = shapes.ravel(shapes.stack(parts, -1))[:words]
    result = reinterpret(p.reshape(bits, (wanted.size, wanted.dtype.itemsize // 4)), wanted.dtype)
    return [shapes.stack([key, counter + blocks, *rest]), p.reshape(result, wanted.shape)]
