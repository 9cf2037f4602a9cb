"""`Generation`: an answer as it is written, and how fast that went."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

import numpy as np

from strop.errors import StropError
from strop.generation.engine import Engine
from strop.generation.search import Search
from strop.generation.text.pieces import Detokenizer, StopStrings


class Generation:
    """Iterate over it for the text piece by piece, or read `text` for all of it. Nothing runs until then.

    It refers to nothing that refers back to it, so dropping it frees its cache at once.
    """

    def __init__(
        self, engine: Engine, search: Search, prompt: list[int], detokenizer: Detokenizer, stop: Sequence[str]
    ) -> None:
        self.search, self._engine = search, engine
        self.prompt_tokens, self.tokens, self.logprobs = prompt, search.tokens, search.logprobs
        self._detokenizer, self._stop = detokenizer, StopStrings(stop)
        self._written: list[str] = []
        self._decoded = 0  # tokens that the detokenizer has had
        self._prompt_seconds, self._step_seconds, self._steps = 0.0, 0.0, 0

    @property
    def reason(self) -> str | None:
        """Why it ended: "stop", "length" for `max_tokens`, "context", or "interrupted" by an exception."""
        return self.search.reason

    @property
    def reused_tokens(self) -> int:
        """The tokens of the prompt that were not read, since an earlier answer had left their keys and values."""
        return self.search.reused

    @property
    def score(self) -> float | None:
        """With beams, the best answer's score. Else, with `logprobs`, their sum, with that of the stop token."""
        return self.search.score

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if self.reason == "interrupted":
            raise StropError(f"the answer was interrupted after {len(self.tokens)} tokens; ask for it again")
        try:
            while self.reason is None:
                start, is_reading = time.perf_counter(), self.search.is_reading
                piece = self.advance(self._engine.run(self.search.rows()))
                self._count(time.perf_counter() - start, is_reading)
                if piece:
                    return piece
        except BaseException:
            self.search.abandon("interrupted")
            raise
        raise StopIteration

    def advance(self, logits: np.ndarray) -> str:
        """Take the logits of a pass over the search's rows, and give the text that they settle."""
        self.search.advance(logits)
        piece = "".join(map(self._detokenizer.add, self.tokens[self._decoded :]))
        self._decoded = len(self.tokens)
        if self.reason:
            piece += self._detokenizer.rest()
        piece = self._stop.add(piece)
        if self._stop.found:
            self.search.finish("stop")
        elif self.reason:
            piece += self._stop.held
        self._written.append(piece)
        return piece

    def _count(self, seconds: float, is_reading: bool) -> None:
        if is_reading:
            self._prompt_seconds += seconds
        else:
            self._step_seconds += seconds
            self._steps += 1

    @property
    def text(self) -> str:
        for _ in self:
            pass
        return "".join(self._written)

    def __str__(self) -> str:
        return self.text

    @property
    def prompt_speed(self) -> float | None:
        """Tokens of the prompt that were read in a second, up to the first of the answer."""
        count = len(self.prompt_tokens) - self.reused_tokens
        return count / self._prompt_seconds if self._prompt_seconds else None

    @property
    def speed(self) -> float | None:
        """Tokens a second after the first. Time that the caller spends between pieces does not count."""
        return self._steps / self._step_seconds if self._steps else None
