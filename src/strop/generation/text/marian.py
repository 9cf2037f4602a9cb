"""Marian's tokenizer: a SentencePiece model cuts the source, and a vocabulary of its own numbers the pieces."""

from __future__ import annotations

import json
import re
from typing import Any

import tokenizers

from strop.generation.text.tokenizer import SPACE, Tokenizer, added_token, compiled

END, UNKNOWN, PADDING = "</s>", "<unk>", "<pad>"
LANGUAGE = re.compile(r">>.+?<<")  # at the start of a source, it names the language to translate into


class MarianTokenizer(Tokenizer):
    """`cutter` is the content of source.spm, and `numbers` that of vocab.json."""

    def __init__(self, cutter: bytes, numbers: dict[str, int], ends: set[int]) -> None:
        import sentencepiece

        self._arguments = cutter, numbers, ends
        self._cutter, self._numbers = sentencepiece.SentencePieceProcessor(model_proto=cutter), numbers
        self.special, self.templates, self.stop_tokens = {}, {}, ends | {numbers[END]}
        definition = {
            "version": "1.0",
            "added_tokens": [added_token(name, numbers[name], True) for name in (END, UNKNOWN, PADDING)],
            "model": {"type": "WordLevel", "vocab": numbers, "unk_token": UNKNOWN},
            "decoder": {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always"},
        }
        self.library = compiled(tokenizers.Tokenizer.from_str(json.dumps(definition)))

    def __reduce__(self) -> tuple[Any, ...]:
        return MarianTokenizer, self._arguments

    def _encode(self, text: str, framed: bool) -> list[int]:
        language = LANGUAGE.match(text)
        pieces = [language[0]] if language else []
        pieces += self._cutter.encode(text[language.end() :] if language else text, out_type=str)
        tokens = [self._numbers.get(piece, self._numbers[UNKNOWN]) for piece in pieces]
        return [*tokens, self._numbers[END]] if framed else tokens
