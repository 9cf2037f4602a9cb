"""`Tokenizer`: what a folder's tokenizer and a GGUF file's have in common."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import tokenizers

from strop.errors import InputError

SLICE = 1 << 16  # characters that are tokenised at a time to size up a long text; each takes some 150 bytes
LONGEST_CONTEXT = 1 << 21  # tokens, for a model that does not state its own
SPACE = "\u2581"  # how SentencePiece spells a space
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}


class Tokenizer(ABC):
    """`special` has the variables, such as `bos_token`, that its chat `templates` may use."""

    library: Any  # from `compiled`
    special: dict[str, Any]
    templates: dict[str, str]
    stop_tokens: set[int]

    @abstractmethod
    def _encode(self, text: str, framed: bool) -> list[int]: ...

    def encode(self, text: str, framed: bool = True, limit: int | None = None) -> list[int]:
        """The tokens of `text`; if `framed`, with those that begin and end any text, such as `<s>`.

        A text that has far more than `limit` tokens is refused without tokenising it all.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from None
        if len(text) > SLICE:
            self._check_length(text, limit or LONGEST_CONTEXT)
        return self._encode(text, framed)

    def _check_length(self, text: str, limit: int) -> None:
        count = 0
        for start in range(0, len(text), SLICE):
            count += len(self._encode(text[start : start + SLICE], False))
            if count > 2 * limit:  # a cut may add a few tokens, never as many again
                raise InputError(f"the prompt has over {count - limit} tokens too many: the model's context is {limit}")

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without the special ones."""
        return self.library.decode(tokens)

    def is_silent(self, token: int) -> bool:
        """Whether decoding skips `token`: it is special, or pads the model's vocabulary."""
        return not self.library.decode([token, token])

    def fallback_byte(self, token: int) -> int | None:
        """The byte that `token` stands for, if it is one such as `<0x0A>`."""
        match = BYTE_TOKEN.fullmatch(self.library.id_to_token(token) or "")
        return int(match[1], 16) if match and self.decode([token]) != match[0] else None

    def token_bytes(self, token: int) -> bytes:
        """What `token` adds in the middle of a text, perhaps part of a character. Special ones are spelled out."""
        if (byte := self.fallback_byte(token)) is not None:
            return bytes([byte])
        once, twice = (self.library.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        name = self.library.id_to_token(token)
        if "\ufffd" in once and all(letter in BYTE_OF_LETTER for letter in name):
            return bytes(BYTE_OF_LETTER[letter] for letter in name)
        return twice[len(once) :].encode()  # a text's first token may lose its space


def added_token(name: str, number: int, is_special: bool) -> dict[str, Any]:
    """An entry for the `added_tokens` of a tokenizer's definition."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": name, "special": is_special, **flags}


def compiled(tokenizer: Any) -> Any:
    """The library's tokenizer, set to neither cut nor pad. It changed at version 1; transformers pins the older."""
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()
