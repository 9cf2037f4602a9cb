"""`Decoder`: a language model, its tokenizer and its chat template."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.generation.context import Context
from strop.generation.exported import ExportedEngine
from strop.generation.folder import DecoderFolder
from strop.generation.sampling import Sampler
from strop.generation.stream import Generation
from strop.generation.text import Messages, Text
from strop.runtime.model import load

Prompt = str | Messages | Sequence[int]


class Decoder:
    """Load it once to answer many prompts, from many threads if need be. `options` are those of `strop.load`."""

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        files = DecoderFolder(folder)
        self.context_length, self._text = files.context, Text(files)
        self.engine = ExportedEngine(files, **options)

    def context(self) -> Context:
        """An empty sequence, for a decoding loop of your own."""
        return Context(self.engine, self.engine.cache())

    def generate(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        chat: bool = True,
        max_tokens: int | None = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Generation:
        """The answer to a text, to a list of `{"role": ..., "content": ...}`, or to a list of tokens.

        chat: whether a text is a user's message, for a model that has a chat template. Else the model continues it.
        max_tokens: `None` goes on until the model stops or its context is full.
        temperature, top_k, top_p: any of these turns on sampling, in place of taking the likeliest token.
        stop: strings that end the answer, besides the model's own stop tokens.
        """
        stop = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(each, str) and each for each in stop):
            raise InputError(f"stop must hold strings that are not empty, not {stop!r}")
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens >= 0):
            raise InputError(f"max_tokens must be an integer of 0 or more, not {max_tokens!r}")
        sampler, context, tokens = (
            Sampler(temperature, top_k, top_p, seed),
            self.context(),
            self._tokens(prompt, system, chat),
        )
        if not tokens:
            raise InputError("the prompt has no tokens")
        if not context.has_room(len(tokens)):
            raise InputError(f"the prompt has {len(tokens)} tokens, but the model's context is {self.context_length}")
        return Generation(context, self._text, tokens, sampler, max_tokens, stop)

    def _tokens(self, prompt: Any, system: str | None, chat: bool) -> list[int]:
        if isinstance(prompt, str):
            if system is None and not (chat and self._text.template):
                return self._text.encode(prompt)
            prompt = [{"role": "user", "content": prompt}]
        items: list[Any] = list(prompt) if isinstance(prompt, list | tuple | np.ndarray) else [None]
        if all(isinstance(each, int | np.integer) for each in items) and system is None:
            vocabulary = self.engine.vocabulary
            if odd := [each for each in items if each < 0 or (isinstance(vocabulary, int) and each >= vocabulary)]:
                raise InputError(f"token {odd[0]} is not among the model's {vocabulary}")
            return list(map(int, items))
        if not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in items):
            raise InputError("a prompt is a text, a list of messages with a role and content, or a list of tokens")
        if not chat:
            raise InputError("a system message, or a list of messages, needs the chat template")
        return self._text.encode_chat([{"role": "system", "content": system}] * (system is not None) + items)


def generate(folder: str | os.PathLike[str], prompt: Prompt, **options: Any) -> Generation:
    """Load a decoder's folder and answer one prompt. `options` are `Decoder`'s and those of its `generate`."""
    loading = {name: options.pop(name) for name in inspect.signature(load).parameters if name in options}
    return Decoder(folder, **loading).generate(prompt, **options)
