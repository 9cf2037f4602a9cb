"""Whisper's special tokens, and its rules for where timestamps may stand."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from strop.errors import InputError, ModelError
from strop.generation.opening import OpenModel
from strop.generation.sampling import log_total

FRAMES_PER_TIMESTAMP = 2


class Span(NamedTuple):
    """Tokens that were spoken between two frames of a window."""

    start: int
    end: int
    tokens: list[int]


class Vocabulary:
    """`settings` are those of generation_config.json."""

    def __init__(self, model: OpenModel, settings: Mapping[str, Any]) -> None:
        def token(name: str) -> int:
            if (number := model.tokenizer.library.token_to_id(f"<|{name}|>")) is None:
                raise ModelError(f"the tokenizer is not Whisper's: it has no <|{name}|>")
            return number

        self.start, self.previous, self.end = token("startoftranscript"), token("startofprev"), token("endoftext")
        self._tasks = {False: token("transcribe"), True: token("translate")}
        self._no_timestamps = token("notimestamps")
        self.no_speech, self._first_timestamp = self._no_timestamps - 1, self._no_timestamps + 1
        self._latest_start = settings.get("max_initial_timestamp_index", 50)
        self.languages = {}  # of a model that knows more than English
        if settings.get("is_multilingual", self.end > 50256):
            numbers = range(self.start + 1, self._tasks[True])
            self.languages = {model.tokenizer.library.id_to_token(i).strip("<|>"): i for i in numbers}

    def checked_language(self, language: str | None, translate: bool) -> str | None:
        """Whisper's code for a tag such as "de", "DE" or "pt-BR". `None` if none is given."""
        code = re.split("[-_]", str(language).strip().lower())[0] if language else None
        if not self.languages and (translate or code not in (None, "en")):
            raise InputError("the model knows only English")
        if self.languages and code not in (None, *self.languages):
            raise InputError(f"language must be one of {', '.join(sorted(self.languages))}; not {language!r:.40}")
        return code

    def likeliest_language(self, logits: np.ndarray) -> str:
        """By the logits that follow the start token."""
        return max(self.languages, key=lambda code: logits[self.languages[code]], default="en")

    def task(self, language: str, translate: bool, timestamps: bool) -> list[int]:
        """The tokens that follow the start token."""
        tokens = [self.languages[language], self._tasks[translate]] if self.languages else []
        return tokens if timestamps else [*tokens, self._no_timestamps]

    def timestamp_rule(self, scores: np.ndarray, answer: Sequence[int]) -> None:
        """Each stretch of text lies between two timestamps, and timestamps never go back."""
        first = self._first_timestamp
        scores[self._no_timestamps] = -np.inf
        if not answer:
            scores[:first] = -np.inf
            if self._latest_start is not None:
                scores[first + self._latest_start + 1 :] = -np.inf
            return
        latest = next((token for token in reversed(answer) if token >= first), first - 1)
        if answer[-1] < first:  # within a stretch, which cannot end where it began
            scores[first : latest + 1] = -np.inf
        elif len(answer) == 1 or answer[-2] >= first:  # a stretch has just begun
            scores[first:] = -np.inf
        else:  # one has just ended
            scores[: self.end] = scores[first:latest] = -np.inf
        if scores[first:].max() > -np.inf and log_total(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf  # some timestamp is likelier than any word

    def spans(self, tokens: list[int], length: int) -> tuple[list[Span], int]:
        """The finished stretches in a window of `length` frames, and the frame at which the next window starts."""
        is_time = [token >= self._first_timestamp for token in tokens]
        cuts = [i for i in range(1, len(tokens)) if is_time[i - 1] and is_time[i]]
        if not cuts:
            last = max((self._frame(token) for token in tokens), default=0)
            return [Span(0, last if last > 0 else length, tokens)], length
        is_complete = is_time[-2:] == [False, True]
        bounds = [0, *cuts, len(tokens)] if is_complete else [0, *cuts]
        spans = [Span(self._frame(tokens[a]), self._frame(tokens[b - 1]), tokens[a:b]) for a, b in pairwise(bounds)]
        return spans, length if is_complete else min(max(spans[-1].end, 1), length)

    def _frame(self, timestamp: int) -> int:
        return (timestamp - self._first_timestamp) * FRAMES_PER_TIMESTAMP
