"""Hashes of features and of n-grams."""

from __future__ import annotations

from functools import partial

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import microsoft_operator
from strop.ir import TensorType, Value
from strop.operators import primitives as p
from strop.operators.classical import text
from strop.operators.classical.objects import OBJECT, in_python
from strop.operators.tensors import indexing, shapes
from strop.operators.tensors.randomness import words_of


@partial(microsoft_operator, widen=False)
def MurmurHash3(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    flat = shapes.ravel(x)
    if x.dtype == OBJECT:
        types = TensorType(np.uint32, (p.unknown_size(), flat.size)), TensorType(np.uint32, flat.shape)
        words, lengths = in_python(text.utf8_words, [flat], *types)
    elif x.dtype.itemsize in (4, 8):
        bits = p.bitcast(flat, np.dtype(f"u{x.dtype.itemsize}"))
        words = shapes.stack(words_of(bits) if x.dtype.itemsize == 8 else [bits])
        lengths = p.constant(x.dtype.itemsize, np.uint32)
    else:
        raise ModelError(f"hashes strings and numbers of 32 or 64 bits, not {x.type}")
    hashes = p.reshape(_murmur3(words, lengths, seed % 2**32), x.shape)
    return hashes if positive else p.bitcast(hashes, np.int32)


def _murmur3(words: Value, lengths: Value, seed: int) -> Value:
    """Appleby's 32-bit hash of each column of `words`, which holds `lengths` bytes and then zeros."""

    def turned(x: Value, bits: int) -> Value:
        return x << bits | x >> 32 - bits

    def absorb(i: Value, state: Value) -> list[Value]:
        state = state ^ turned(p.take(words, i) * 0xCC9E2D51, 15) * 0x1B873593  # a word of zeros changes nothing
        is_whole = p.cast(i, np.uint32) < lengths >> 2
        return [p.where(is_whole, turned(state, 13) * 5 + 0xE6546B64, state)]

    (state,) = p.repeat(words.shape[0], absorb, [p.full(words.shape[1:], seed, np.uint32)])
    state = state ^ lengths
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16


@microsoft_operator
def NGramHashMapping(
    ids: Value,
    multipliers: Value,
    sizes: Value,
    past: Value | None = None,
    offsets: Value | None = None,
    end_token: Value | None = None,
    segments: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> list[Value]:
    (batch, length), kept = ids.shape, max_ngram_size - 1
    filler = p.constant(pad_id, ids.dtype) if end_token is None else p.reshape(end_token, ())
    history = p.concat([p.broadcast_to(filler, (batch, kept)) if past is None else past, ids], 1)
    if segments is not None:  # the past counts as part of the first segment
        segments = shapes.pad(segments, [(0, 0), (kept, 0)], "edge")
    mixed, is_cut, hashes = ids * multipliers[0], p.constant(False), []
    for back in range(1, max_ngram_size):
        earlier = shapes.slice_axis(history, 1, kept - back, length)
        if reset_on_eos and end_token is not None:
            is_cut = is_cut | p.equal(earlier, filler)
        if segments is not None:
            is_cut = is_cut | p.not_equal(shapes.slice_axis(segments, 1, kept - back, length), segments[:, kept:])
        mixed = mixed ^ p.where(is_cut, filler, earlier) * multipliers[back]
        divisors = shapes.slice_axis(sizes, 0, (back - 1) * n_head_per_ngram, n_head_per_ngram)
        hashes.append(mixed[..., None] % indexing.checked_divisor(divisors))
    result = p.concat(hashes, -1)
    return [result if offsets is None else result + offsets, shapes.slice_axis(history, 1, length, kept)]
