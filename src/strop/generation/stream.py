"""`Generation`: an answer as it is written, and how fast that went."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strop.generation.context import Context
    from strop.generation.sampling import Sampler
    from strop.generation.text import Text


class Generation:
    """Iterate over it for the text piece by piece, or read `text` for all of it. Nothing runs until then.

    `reason` is why it ended: "stop", "length" for `max_tokens`, or "context".
    """

    def __init__(
        self, context: Context, text: Text, prompt: list[int], sampler: Sampler, most: int | None, stop: Sequence[str]
    ) -> None:
        self.prompt_tokens, self.tokens = prompt, list[int]()
        self.reason: str | None = None
        self._seconds: list[float] = []  # for the first token, which takes in the prompt, and for each one after it
        self._written: list[str] = []
        self._pieces = self._until(text.pieces(prompt, self._decode(context, sampler, text.stop_tokens, most)), stop)

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        piece = next(filter(None, self._pieces))
        self._written.append(piece)
        return piece

    @property
    def text(self) -> str:
        for _ in self:
            pass
        return "".join(self._written)

    def __str__(self) -> str:
        return self.text

    @property
    def prompt_speed(self) -> float | None:
        """Tokens of the prompt a second, up to the first of the answer."""
        return len(self.prompt_tokens) / self._seconds[0] if self._seconds else None

    @property
    def speed(self) -> float | None:
        """Tokens a second after the first. Time that the caller spends between pieces does not count."""
        return (len(self._seconds) - 1) / sum(self._seconds[1:]) if len(self._seconds) > 1 else None

    def _decode(self, context: Context, sampler: Sampler, ends: set[int], most: int | None) -> Iterator[int]:
        pending = self.prompt_tokens
        while len(self.tokens) != most and context.has_room(len(pending)):
            start = time.perf_counter()
            token = sampler(context.extend(pending))
            self._seconds.append(time.perf_counter() - start)
            if token in ends:
                self.reason = "stop"
                return
            self.tokens.append(token)
            pending = [token]
            yield token
        self.reason = "length" if len(self.tokens) == most else "context"

    def _until(self, pieces: Iterable[str], stop: Sequence[str]) -> Iterator[str]:
        """The text before the first of the `stop` strings. What may be the start of one is held back."""
        held, longest = "", max(map(len, stop), default=0)
        for piece in pieces:
            held += piece
            if places := [held.index(each) for each in stop if each in held]:
                self.reason = "stop"
                yield held[: min(places)]
                return
            starts = range(max(len(held) - longest, 0), len(held))
            safe = next((i for i in starts if any(each.startswith(held[i:]) for each in stop)), len(held))
            yield held[:safe]
            held = held[safe:]
        yield held
