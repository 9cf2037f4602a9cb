"""An answer's text, piece by piece: each is given out once no later token can change it."""

from __future__ import annotations

from collections.abc import Sequence

from strop.generation.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes the tokens that follow a prompt. Its pieces add up to what decoding them all at once gives."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._held: list[int] = []
        # A token's spacing depends on what goes before it, so new tokens are decoded behind the last whole ones.
        self._before = next(([token] for token in reversed(prompt) if self._stands_alone(token)), [])

    def _stands_alone(self, token: int) -> bool:
        tokenizer = self._tokenizer
        if tokenizer.is_silent(token) or tokenizer.fallback_byte(token) is not None:
            return False
        return not tokenizer.decode([token]).endswith("\ufffd")

    def add(self, token: int) -> str:
        if self._tokenizer.is_silent(token):
            return ""
        self._held.append(token)
        if self._tokenizer.fallback_byte(token) is not None:  # a run of these decodes as a whole, or not at all
            return ""
        piece = self.rest()
        if piece.endswith("\ufffd"):  # perhaps the start of a character
            return ""
        self._before, self._held = self._held, []
        return piece

    def rest(self) -> str:
        """The text that is held back."""
        decode = self._tokenizer.decode
        return decode(self._before + self._held)[len(decode(self._before)) :]


class StopStrings:
    """Lets through the text before the first of some strings. What may be the start of one is held back."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._longest = strings, max(map(len, strings), default=0)
        self.held = ""
        self.found: str | None = None

    def add(self, piece: str) -> str:
        if not self._strings:
            return piece
        text = self.held + piece
        if places := [(text.index(each), each) for each in self._strings if each in text]:
            place, self.found = min(places)
            self.held = text[place + len(self.found) :]
            return text[:place]
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        safe = next((i for i in starts if any(each.startswith(text[i:]) for each in self._strings)), len(text))
        self.held = text[safe:]
        return text[:safe]
