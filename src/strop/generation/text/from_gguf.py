"""The tokenizer that a GGUF file describes. It gives the tokens that llama.cpp gives."""

from __future__ import annotations

import heapq
import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from strop.errors import ModelError
from strop.generation.text.splitting import SCHEMES
from strop.generation.text.tokenizer import SPACE, Tokenizer, added_token, compiled

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # kinds of token
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# Tokens that end a turn, though many files name only the one that ends a text, or do not mark them as special.
ENDINGS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>",
    "<eos>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
ASCII_SPACES = " \t\n\v\f\r"


class GgufTokenizer(Tokenizer):
    """`fields` are the file's metadata, by key."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        names = self._field("tokens")
        self._numbers = {name: number for number, name in enumerate(names)}
        self._is_sentencepiece = self._field("model") == "llama"
        roles = {"unknown": 0, "bos": 1, "eos": 2} if self._is_sentencepiece else {}
        for role in (*ROLES, "eot", "eom"):
            if 0 <= (number := self._field(f"{role}_token_id", -1)) < len(names):
                roles[role] = number
        self.special = {variable: names[roles[role]] for role, variable in ROLES.items() if role in roles}
        prefix = "tokenizer.chat_template"
        self.templates = {
            key[len(prefix) + 1 :] or "default": text
            for key, text in fields.items()
            if key.startswith(prefix) and isinstance(text, str)
        }
        endings = {self._numbers[name] for name in ENDINGS if name in self._numbers}
        self.stop_tokens = endings | {roles[role] for role in ("eos", "eot", "eom") if role in roles}

        kinds = dict(enumerate(self._field("token_type", ()))) | dict.fromkeys(endings, CONTROL)
        added = {names[i]: kind for i, kind in kinds.items() if kind in (UNKNOWN, CONTROL, USER_DEFINED) and names[i]}
        self._added = sorted(added, key=lambda name: -len(name.encode()))
        self._stripping = self._stripping_tokens()
        self._adds_space = self._field("add_space_prefix", True)
        definition = self._sentencepiece() if self._is_sentencepiece else self._byte_pairs()
        entries = [added_token(name, self._numbers[name], kind != USER_DEFINED) for name, kind in added.items()]
        definition |= {"version": "1.0", "added_tokens": entries}
        self.library = compiled(tokenizers.Tokenizer.from_str(json.dumps(definition)))
        # The library would take an added token such as "ö" for the byte that this letter spells.
        misread = [name for name, kind in added.items() if kind == USER_DEFINED and not name.isascii()]
        self._literal = {} if self._is_sentencepiece else {self._numbers[name]: name.encode() for name in misread}
        begins = self._is_sentencepiece or self._scheme().begins_with_bos
        self._before = [roles["bos"]] if self._field("add_bos_token", begins) and "bos" in roles else []
        self._after = [roles["eos"]] if self._field("add_eos_token", False) and "eos" in roles else []

    def __reduce__(self) -> tuple[Any, ...]:
        return GgufTokenizer, (self._fields,)

    def _field(self, name: str, default: Any = None) -> Any:
        if (value := self._fields.get(f"tokenizer.ggml.{name}", default)) is None:
            raise ModelError(f"it has no tokenizer.ggml.{name}")
        return value

    def _scheme(self) -> Any:
        if (model := self._field("model")) != "gpt2":
            raise ModelError(f"the tokenizer {model!r} is not supported, only 'llama' and 'gpt2'")
        if (name := self._field("pre", "default")) not in SCHEMES:
            raise ModelError(f"the pre-tokenizer {name!r} is not supported")
        return SCHEMES[name]

    def _stripping_tokens(self) -> set[str]:
        """The added tokens that swallow the spaces after them.

        GGUF has no field for that. By llama.cpp's convention, a file says so through `general.name`.
        """
        name = str(self._fields.get("general.name", "")).lower()
        if "phi-3" in name or "phi3" in name:
            return set(self._added) - {"<unk>", "<s>", "<|endoftext|>"}
        return set()

    def _sentencepiece(self) -> dict[str, Any]:
        """A definition that serves only to decode: the library cannot merge by scores."""
        self._scores = dict(zip(self._field("tokens"), self._field("scores", [0] * len(self._numbers))))
        steps: list[Any] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
        steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._adds_space:
            steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "model": {"type": "BPE", "vocab": self._numbers, "merges": [], "byte_fallback": True},
            "decoder": {"type": "Sequence", "decoders": steps},
        }

    def _byte_pairs(self) -> dict[str, Any]:
        scheme = self._scheme()
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in scheme.patterns
        ]
        model = {"type": "BPE", "vocab": self._numbers, "merges": self._field("merges")}
        return {
            "model": model | {"ignore_merges": scheme.takes_whole_words},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
            "decoder": as_bytes,
        }

    def decode(self, tokens: Sequence[int]) -> str:
        if self._literal.keys().isdisjoint(tokens):
            return super().decode(tokens)
        spelled = [self.token_bytes(token) for token in tokens if not self.is_silent(token)]
        return b"".join(spelled).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        return self._literal.get(token) or super().token_bytes(token)

    def _encode(self, text: str, framed: bool) -> list[int]:
        tokens: list[int] = []
        for part in self._parts(text):
            if isinstance(part, int):
                tokens.append(part)
            elif self._is_sentencepiece:
                tokens += self._encode_pieces(f" {part}" if self._adds_space else part)
            else:
                tokens += map(int, self.library.encode(part, add_special_tokens=False).ids)
        return self._before + tokens + self._after if framed else tokens

    def _parts(self, text: str) -> list[str | int]:
        """The added tokens in `text`, found longest first, and the stretches of plain text between them."""
        parts: list[str | int] = [text]
        for name in [name for name in self._added if name in text]:
            found: list[str | int] = []
            for part in parts:
                if isinstance(part, int):
                    found.append(part)
                    continue
                first, *others = part.split(name)
                found.append(first)
                for other in others:
                    found += [self._numbers[name], other.lstrip(ASCII_SPACES) if name in self._stripping else other]
            parts = found
        return [part for part in parts if part != ""]

    def _encode_pieces(self, text: str) -> list[int]:
        tokens = []
        for piece in _merged(text.replace(" ", SPACE), self._scores):
            names = [piece] if piece in self._numbers else [f"<0x{byte:02X}>" for byte in piece.encode()]
            tokens += [self._numbers.get(name, self._field("unknown_token_id", 0)) for name in names]
        return tokens


def _merged(text: str, scores: dict[str, float]) -> list[str]:
    """SentencePiece's merging: join the neighbours that make the piece with the highest score, leftmost first."""
    pieces = [*text, ""]  # each lies at the place of its first character, and leaves "" at the others
    before = list(range(-1, len(text)))
    offers: list[tuple[float, int, int, int]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and pieces[right] and (joined := pieces[left] + pieces[right]) in scores:
            heapq.heappush(offers, (-scores[joined], left, right, len(joined)))

    for place in range(len(text)):
        offer(place - 1, place)
    while offers:
        _, left, right, size = heapq.heappop(offers)
        if pieces[left] and pieces[right] and len(pieces[left]) + len(pieces[right]) == size:
            pieces[left], pieces[right] = pieces[left] + pieces[right], ""
            before[left + size] = left
            offer(before[left], left)
            offer(left, left + size)
    return [piece for piece in pieces if piece]
