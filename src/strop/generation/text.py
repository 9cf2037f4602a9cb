"""Between text and tokens: the folder's tokenizer and its chat template."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from strop.errors import InputError, ModelError, StropError
from strop.generation.folder import DecoderFolder

try:
    import jinja2.sandbox
    import tokenizers
except ImportError as error:
    raise StropError(f"generating text needs {error.name}: install strop's `generate` extra") from None

Messages = Sequence[Mapping[str, Any]]
TRAINING_MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # blocks that only render their contents


class Text:
    def __init__(self, folder: DecoderFolder) -> None:
        self.folder, self.settings = folder, folder.read("tokenizer_config.json")
        file = folder.path / "tokenizer.json"
        if not file.is_file():
            raise ModelError(f"{folder.path} has no tokenizer.json; copy it from the original model")
        try:
            self.tokenizer = _open_tokenizer(file)
        except Exception as error:  # the library raises no narrower type
            raise ModelError(f"{file}: {error}") from None
        tokens = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        self.special = {key: each.get("content") if isinstance(each, dict) else each for key, each in tokens.items()}
        end = self.special.get("eos_token")
        self.stop_tokens = folder.stop_tokens | ({self.tokenizer.token_to_id(end)} if isinstance(end, str) else set())

    @cached_property
    def template(self) -> str | None:
        found = self.folder.text("chat_template.jinja") or self.settings.get("chat_template")
        if isinstance(found, list):
            found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}.get("default")
        return found if isinstance(found, str) else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from None
        return list(map(int, self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids))

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation so far, and the start of the model's turn."""
        if self.template is None:
            raise InputError(f"{self.folder.path} has no chat template; give the prompt as plain text")
        try:
            text = self._compiled.render(self.special, messages=messages, add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise ModelError(f"{self.folder.path}: its chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _compiled(self) -> Any:
        """With the settings and functions that templates take for granted."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        plain = TRAINING_MARKS.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", self.template or "")
        return sandbox.from_string(plain)

    def pieces(self, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that each token adds, once its characters are whole. A token's spacing depends on those `before`."""
        window = list(before[-4:])
        shown, known = self.tokenizer.decode(window), len(window)
        for token in tokens:
            window.append(token)
            text = self.tokenizer.decode(window)
            if len(text) > len(shown) and not text.endswith("\ufffd"):
                yield text[len(shown) :]
                window = window[known:]
                shown, known = self.tokenizer.decode(window), len(window)
        yield self.tokenizer.decode(window)[len(shown) :]


def _open_tokenizer(file: Path) -> Any:
    """One that neither cuts nor pads. The library changed at version 1, and transformers still pins the older."""
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")
