"""What a model's generation_config.json forces and suppresses, and how it scores beams, as in transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.generation.sampling import Rule, log_total


@dataclass(frozen=True)
class GenerationConfig:
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()  # as the answer's first
    bad_words_ids: Sequence[Sequence[int]] = ()  # runs of tokens that may not be completed
    forced_bos_token_id: int | None = None  # the second token of the sequence
    forced_eos_token_id: int | Sequence[int] | None = None  # the last token that there is room for
    min_length: int = 0  # of the whole sequence, before it may end
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    renormalize_logits: bool = False  # whether beams are scored among the tokens that are allowed
    length_penalty: float = 1.0
    early_stopping: bool | str = False

    @staticmethod
    def read(settings: Mapping[str, Any], vocabulary: int) -> GenerationConfig:
        given: dict[str, Any] = {each.name: settings.get(each.name) for each in fields(GenerationConfig)}
        given = {name: value for name, value in given.items() if value not in (None, [])}
        for name, value in given.items():
            if not _is_valid(name, value, vocabulary):
                raise ModelError(f"the generation setting {name}={value!r:.60} does not suit the model")
        return GenerationConfig(**given)

    def rules(self, prompt: Sequence[int], most: int | None, ends: Sequence[int]) -> list[Rule]:
        """The rules for an answer of at most `most` tokens, which any of `ends` ends."""
        shortest = self.min_new_tokens or self.min_length - len(prompt)
        suppressed = np.array(self.suppress_tokens, np.intp)
        suppressed_first = np.array(self.begin_suppress_tokens, np.intp)
        forces_first = self.forced_bos_token_id is not None and len(prompt) == 1

        def apply(scores: np.ndarray, answer: Sequence[int]) -> None:
            if self.no_repeat_ngram_size:
                scores[_repeating([*prompt, *answer], self.no_repeat_ngram_size)] = -np.inf
            for *start, last in self.bad_words_ids:
                is_next = [*prompt, *answer][-len(start) :] == start if start else last not in ends
                if is_next:
                    scores[last] = -np.inf
            if len(answer) < shortest:
                scores[list(ends)] = -np.inf
            if forces_first and not answer:
                _force(scores, self.forced_bos_token_id)
            if self.forced_eos_token_id is not None and len(answer) + 1 == most:
                _force(scores, self.forced_eos_token_id)
            scores[suppressed] = -np.inf
            if len(answer) == (1 if forces_first else 0):
                scores[suppressed_first] = -np.inf
            if self.renormalize_logits:
                scores -= log_total(scores)

        return [] if self == GenerationConfig() else [apply]


def _is_valid(name: str, value: Any, vocabulary: int) -> bool:
    def are_tokens(tokens: Any) -> bool:
        return isinstance(tokens, list) and all(type(token) is int and 0 <= token < vocabulary for token in tokens)

    if name == "bad_words_ids":
        return isinstance(value, list) and all(word and are_tokens(word) for word in value)
    if name.endswith(("suppress_tokens", "token_id")):
        return are_tokens(value) or (name.endswith("token_id") and are_tokens([value]))
    if name == "length_penalty":
        return isinstance(value, int | float) and -10 <= value <= 10
    return name == "early_stopping" or (isinstance(value, int) and value >= 0)


def _force(scores: np.ndarray, tokens: Any) -> None:
    scores[:] = -np.inf
    scores[tokens] = 0


def _repeating(tokens: list[int], size: int) -> np.ndarray:
    """The tokens that would make the last `size` the same as some earlier run."""
    if len(tokens) < size:
        return np.empty(0, np.intp)
    runs = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
    return runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1]
