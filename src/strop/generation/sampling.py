"""The choice of the next token: the `Sampling` record of a caller's options, and the `Sampler` that follows it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple, cast

import numpy as np

from strop.errors import InputError, ModelError

# Changes the scores of the next token in place, given the answer so far. A score of -inf forbids a token.
Rule = Callable[[np.ndarray, Sequence[int]], None]
BLOCK = 1024  # scores
LARGEST = 1e6  # of a penalty or a bias: far beyond any logit, and far from overflowing float32


def _option(kind: type, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
    return field(default=None, metadata={"check": (kind, wanted, is_valid)})


def _is_moderate(number: Any) -> bool:
    return isinstance(number, Real) and bool(-LARGEST <= cast(float, number) <= LARGEST)


def _is_bias(table: Mapping[Any, Any]) -> bool:
    return all(isinstance(token, Integral) and _is_moderate(bias) for token, bias in table.items())


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen; docs/generating.md has each option. With none, the likeliest token is taken."""

    temperature: float | None = _option(Real, "from 0 to 1e38", lambda x: 0 <= x <= 1e38)
    top_k: int | None = _option(Integral, "a positive integer", lambda x: x >= 1)
    top_p: float | None = _option(Real, "above 0 and at most 1", lambda x: 0 < x <= 1)
    min_p: float | None = _option(Real, "from 0 to 1", lambda x: 0 <= x <= 1)
    seed: int | None = _option(Integral, "an integer of 0 or more", lambda x: x >= 0)
    repetition_penalty: float | None = _option(Real, "from 1e-6 to 1e6", lambda x: 1 / LARGEST <= x <= LARGEST)
    presence_penalty: float | None = _option(Real, "from -1e6 to 1e6", _is_moderate)
    frequency_penalty: float | None = _option(Real, "from -1e6 to 1e6", _is_moderate)
    logit_bias: Mapping[int, float] | None = _option(Mapping, "a number from -1e6 to 1e6 by token", _is_bias)
    logprobs: int | None = _option(Integral, "an integer of 0 or more", lambda x: x >= 0)
    beams: int | None = _option(Integral, "an integer from 1 to 256", lambda x: 1 <= x <= 256)
    length_penalty: float | None = _option(Real, "from -10 to 10", lambda x: -10 <= x <= 10)

    def __post_init__(self) -> None:
        for option in fields(self):
            kind, wanted, is_valid = option.metadata["check"]
            value = getattr(self, option.name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not is_valid(value)):
                raise InputError(f"{option.name} must be {wanted}, not {value!r:.60}")
        if self.has_beams and self.is_random:
            raise InputError("beams look for the likeliest answer, and do not go with sampling")

    @property
    def is_random(self) -> bool:
        if self.temperature is None:
            return bool(self.top_k or self.top_p or self.min_p)
        return self.temperature > 0

    @property
    def has_beams(self) -> bool:
        return self.beams is not None and self.beams > 1


class Logprob(NamedTuple):
    """The model's log-probability of a token, before any penalty or temperature, and those of the likeliest."""

    token: int
    logprob: float
    top: dict[int, float]


class Sampler:
    """Chooses the tokens of one answer to `prompt`."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] = (), rules: Sequence[Rule] = ()) -> None:
        self.sampling, self._rules = sampling, rules
        self._prompt = np.unique(np.array(prompt, np.intp)) if sampling.repetition_penalty else None
        self._random = np.random.default_rng(sampling.seed) if sampling.is_random else None

    def adjust(self, scores: np.ndarray, answer: Sequence[int]) -> None:
        """Apply the bias, the penalties and the rules, in place."""
        sampling = self.sampling
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
        if self._prompt is not None and (penalty := sampling.repetition_penalty):
            seen = np.concatenate([self._prompt, np.array(answer, np.intp)])
            repeated = scores[seen]
            scores[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        if answer and (sampling.presence_penalty or sampling.frequency_penalty):
            seen, counts = np.unique(answer, return_counts=True)
            scores[seen] -= (sampling.presence_penalty or 0) + (sampling.frequency_penalty or 0) * counts
        for rule in self._rules:
            rule(scores, answer)

    def choose(self, logits: np.ndarray, answer: Sequence[int]) -> int:
        """The token after `answer`. `logits` are overwritten."""
        self.adjust(logits, answer)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}")
        if self._random is None:
            return best
        tokens, weights = self._candidates(logits, logits[best])
        sums = np.cumsum(weights)
        return int(tokens[np.searchsorted(sums, (1 - self._random.random()) * sums[-1])])

    def _candidates(self, logits: np.ndarray, highest: float) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and their weights, of which the largest is 1."""
        sampling, tokens = self.sampling, np.arange(logits.size)
        if sampling.top_k and sampling.top_k < logits.size:
            tokens = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - highest) / (sampling.temperature or 1))
        if sampling.top_p and sampling.top_p < 1:
            tokens, weights = _nucleus(tokens, weights, sampling.top_p)
        if sampling.min_p:
            kept = weights >= sampling.min_p
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights


def _nucleus(tokens: np.ndarray, weights: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The fewest tokens that have this share of the weight."""
    total = weights.sum()
    kept = np.flatnonzero(weights >= (1 - share) * total / weights.size)  # all the others together are too light
    kept = kept[np.argsort(-weights[kept], kind="stable")]
    kept = kept[: np.searchsorted(np.cumsum(weights[kept]), share * total) + 1]
    return tokens[kept], weights[kept]


def log_total(logits: np.ndarray) -> np.floating:
    """What to take off a vector of logits to make them log-probabilities."""
    if not math.isfinite(best := logits.max()):
        raise ModelError(f"the model gave a logit of {best}")
    shifted = logits - best
    return best + np.log(np.exp(shifted, out=shifted).sum())


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores, in falling order. Only the blocks with the highest peaks are sorted."""
    if not count:
        return np.empty(0, np.intp)
    peaks = np.maximum.reduceat(scores, np.arange(0, scores.size, BLOCK))
    blocks = np.argsort(-peaks)[:count]
    places = (np.sort(blocks)[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    places = places[places < scores.size]
    if len(blocks) == count:
        places = places[scores[places] >= peaks[blocks[-1]]]
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def logprob_of(token: int, logprobs: np.ndarray, alternatives: int) -> Logprob:
    top = highest(logprobs, alternatives)
    return Logprob(token, float(logprobs[token]), dict(zip(top.tolist(), logprobs[top].tolist())))
