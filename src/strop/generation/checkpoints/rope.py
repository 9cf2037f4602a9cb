"""The frequencies of rotary position embeddings, under each way of stretching them to a longer context."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.errors import ModelError

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Rope:
    """A pair of features turns by its frequency for each position, and is multiplied by `gain`.

    A sequence of more than `long_after` tokens takes `long_frequencies` at all of its positions.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_after: int | None = None


def rope_of(parameters: Parameters, depth: int, context: int) -> Rope:
    """`parameters` are transformers' `rope_parameters`, and `depth` the features of a head."""
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind not in KINDS:
        raise ModelError(f"the rope type {kind!r} is not supported")
    stretch, own_fields = KINDS[kind]
    if unknown := [name for name in parameters if name not in (*SHARED_FIELDS, *own_fields)]:
        raise ModelError(f"the rope field {unknown[0]!r} is not understood")
    turned = int(depth * parameters.get("partial_rotary_factor", 1.0))
    plain = 1 / np.float32(parameters["rope_theta"]) ** (np.arange(0, turned, 2, dtype=np.float32) / turned)
    return stretch(plain, {"original_max_position_embeddings": context, **parameters}, context)


def _rope(frequencies: np.ndarray, gain: float = 1.0) -> Rope:
    return Rope(tuple(frequencies.astype(np.float32).tolist()), gain)


def _plain(frequencies: np.ndarray, parameters: Parameters, context: int) -> Rope:
    return _rope(frequencies)


def _linear(frequencies: np.ndarray, parameters: Parameters, context: int) -> Rope:
    """The factor is a number, or in a GGUF file one for each frequency."""
    return _rope(frequencies / np.array(parameters["factor"], np.float32))


def _llama3(frequencies: np.ndarray, parameters: Parameters, context: int) -> Rope:
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
    return _rope(_blended(frequencies, parameters["factor"], (high - turns) / (high - low)))


def _yarn(frequencies: np.ndarray, parameters: Parameters, context: int) -> Rope:
    factor, count = parameters["factor"], len(frequencies)

    def pair_that_turns(times: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / times
        return count * math.log(wavelength / (2 * math.pi), parameters["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(parameters.get("beta_fast") or 32), pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    usual_gain = gain(above) / gain(below) if above and below else gain(1)
    shares = (np.arange(count) - first) / (last - first or 0.001)
    return _rope(_blended(frequencies, factor, shares), parameters.get("attention_factor", usual_gain))


def _longrope(frequencies: np.ndarray, parameters: Parameters, context: int) -> Rope:
    original = parameters["original_max_position_embeddings"]
    usual_gain = math.sqrt(1 + math.log(max(context / original, 1), original))
    short, long = (frequencies / np.array(parameters[name], np.float32) for name in ("short_factor", "long_factor"))
    rope = _rope(short, parameters.get("attention_factor", usual_gain))
    return replace(rope, long_frequencies=_rope(long).frequencies, long_after=original)


def _blended(frequencies: np.ndarray, factor: float, shares: np.ndarray) -> np.ndarray:
    """Each frequency goes its share of the way to being divided by the factor."""
    shares = shares.clip(0, 1)
    return frequencies * (1 - shares) + frequencies / factor * shares


SHARED_FIELDS = (
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
)
YARN_FIELDS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned")
LONG_FIELDS = ("attention_factor", "short_factor", "long_factor")
KINDS: dict[str, tuple[Callable[[np.ndarray, Parameters, int], Rope], tuple[str, ...]]] = {
    "default": (_plain, ()),
    "dynamic": (_plain, ()),  # it changes nothing within the model's context
    "linear": (_linear, ()),
    "llama3": (_llama3, ("low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, YARN_FIELDS),
    "longrope": (_longrope, LONG_FIELDS),
    "su": (_longrope, LONG_FIELDS),  # its name in the first Phi-3 models
}
