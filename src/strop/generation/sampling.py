"""The choice of the next token."""

from __future__ import annotations

import math

import numpy as np

from strop.errors import InputError, ModelError


class Sampler:
    """Takes the likeliest token, unless it is given a temperature above 0, `top_k` or `top_p`."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if temperature is not None and not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {temperature!r}")
        if top_k is not None and not (isinstance(top_k, int) and top_k >= 1):
            raise InputError(f"top_k must be a positive integer, not {top_k!r}")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not (isinstance(seed, int) and seed >= 0):
            raise InputError(f"seed must be an integer of 0 or more, not {seed!r}")
        self.temperature = float(bool(top_k or top_p)) if temperature is None else temperature
        self.top_k, self.top_p, self.random = top_k, top_p or 1, np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}")
        if not self.temperature:
            return best
        tokens = np.arange(logits.size)
        if self.top_k and self.top_k < logits.size:
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            tokens, weights = _nucleus(tokens, weights, self.top_p)
        sums = np.cumsum(weights)
        return int(tokens[np.searchsorted(sums, (1 - self.random.random()) * sums[-1])])


def _nucleus(tokens: np.ndarray, weights: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The fewest tokens that have this share of the weight."""
    total = weights.sum()
    kept = np.flatnonzero(weights >= (1 - share) * total / weights.size)  # all the others together are too light
    kept = kept[np.argsort(-weights[kept], kind="stable")]
    kept = kept[: np.searchsorted(np.cumsum(weights[kept]), share * total) + 1]
    return tokens[kept], weights[kept]
