"""`Decoder`: a language model, its tokenizer and its chat template."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.generation.beams import search_for
from strop.generation.context import Context, checked_tokens
from strop.generation.folder import is_speech_model
from strop.generation.hub import locate
from strop.generation.opening import OpenModel, open_model
from strop.generation.prefixes import Prefixes
from strop.generation.released import migrate
from strop.generation.sampling import Rule, Sampler, Sampling
from strop.generation.search import Caches, Encoded, Task
from strop.generation.stream import Generation
from strop.generation.text.pieces import Detokenizer
from strop.generation.text.template import Messages, render
from strop.runtime.model import load

Prompt = str | Messages | Sequence[int]


class Decoder:
    """Load it once to answer many prompts, from many threads if need be.

    folder: a name on the Hugging Face hub, a folder of safetensors, a GGUF file, or an export or its model file.
    bits: 8 or 4, to quantise weights that are floats.
    options: those of `strop.load`.
    """

    def __init__(self, folder: str | os.PathLike[str], bits: int | None = None, **options: Any) -> None:
        path = locate(folder)
        if is_speech_model(path):
            raise ModelError(f"{folder} is a speech model; use `strop transcribe` or `strop.Transcriber`")
        self._adopt(open_model(path, bits, options))

    def _adopt(self, model: OpenModel) -> None:
        self.engine, self.tokenizer, self._config = model.engine, model.tokenizer, model.config
        self.context_length = self.engine.context_length
        self.has_encoder = model.start_token is not None
        self._start_token, self._ends = model.start_token, model.ends
        self._prefixes = Prefixes(self.engine)
        self._schema_vocabulary: Any = None  # made at the first schema

    def __getstate__(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "tokenizer": self.tokenizer,
            "config": self._config,
            "start_token": self._start_token,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(migrate(state) if "_text" in state else OpenModel(**state))

    def context(self, source: str | Sequence[int] | None = None) -> Context:
        """An empty sequence, for a decoding loop of your own. A model with an encoder needs the `source`."""
        if (source is not None) != self.has_encoder:
            raise InputError("a context takes a source if, and only if, the model has an encoder")
        if source is None:
            return Context(self.engine, self.engine.cache())
        return Context(self.engine, self.engine.encode(self._tokens(source, None, False, {})))

    def generate(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        chat: bool = True,
        max_tokens: int | None = 256,
        stop: str | Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> Generation:
        """The answer to a text, to a list of `{"role": ..., "content": ...}`, or to a list of tokens.

        chat: whether a text is a user's message, for a model that has a chat template. Else the model continues it.
        max_tokens: `None` goes on until the model stops or its context is full.
        stop: strings that end the answer, besides the model's own stop tokens.
        schema: a JSON schema that the answer must meet.
        tools, enable_thinking, template_arguments: variables for the chat template.
        sampling: the fields of `Sampling`, such as temperature, top_p, repetition_penalty, seed, logprobs and beams.
        """
        options, stop = self._sampling(sampling), _stop_strings(stop)
        if max_tokens is not None and not (isinstance(max_tokens, int | np.integer) and max_tokens >= 0):
            raise InputError(f"max_tokens must be an integer of 0 or more, not {max_tokens!r}")
        tokens = self._tokens(prompt, system, chat, _variables(tools, enable_thinking, template_arguments))
        caches: Caches = self._prefixes
        start = tokens
        if self._start_token is not None:
            caches, start = Encoded(self.engine, tokens), [self._start_token]
        most, cut = max_tokens, "length"
        if self.context_length is not None:
            room = self.context_length - len(start) + 1  # the last token need not be taken in
            if most is None or most > room:
                most, cut = room, "context"
        rules = self._config.rules(start, most, self._ends) + self._schema_rules(schema, options)
        task = Task(start, Sampler(options, start, rules), self._ends, most, cut)
        search = search_for(task, caches, self._config)
        return Generation(self.engine, search, tokens, Detokenizer(self.tokenizer, start), stop)

    def _sampling(self, given: dict[str, Any]) -> Sampling:
        if unknown := given.keys() - {option.name for option in fields(Sampling)}:
            raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
        sampling = Sampling(**given)
        try:
            checked_tokens(list(sampling.logit_bias or ()), self.engine.vocabulary)
        except InputError as error:
            raise InputError(f"logit_bias: {error}") from None
        return sampling

    def _schema_rules(self, schema: Any, sampling: Sampling) -> list[Rule]:
        if schema is None:
            return []
        if sampling.has_beams:
            raise InputError("beams do not go with a schema")
        from strop.generation.schema import SchemaRule, vocabulary_for

        if self._schema_vocabulary is None:
            self._schema_vocabulary = vocabulary_for(self.tokenizer, self.engine.vocabulary, self._ends)
        return [SchemaRule(self._schema_vocabulary, schema)]

    def _tokens(self, prompt: Any, system: str | None, chat: bool, variables: dict[str, Any]) -> list[int]:
        limit = self.engine.source_limit if self.has_encoder else self.context_length
        is_list = isinstance(prompt, list | tuple | np.ndarray)
        needs_template = system is not None or "tools" in variables
        if isinstance(prompt, str) and not needs_template and not (chat and self.tokenizer.templates):
            tokens = self.tokenizer.encode(prompt, limit=limit)
        elif is_list and not needs_template and all(isinstance(each, int | np.integer) for each in prompt):
            tokens = prompt
        else:
            messages = _messages(prompt, system)
            if not chat:
                raise InputError("a system message, tools, or a list of messages, needs the chat template")
            tokens = self.tokenizer.encode(render(self.tokenizer, messages, variables), framed=False, limit=limit)
        if not len(tokens):
            raise InputError("the prompt has no tokens")
        if limit is not None and len(tokens) > limit:
            raise InputError(f"the prompt has {len(tokens)} tokens, but the model's context is {limit}")
        return checked_tokens(tokens, self.engine.vocabulary)


def _stop_strings(stop: Any) -> list[str]:
    if stop is None:
        return []
    strings = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(each, str) and each for each in strings):
        raise InputError(f"stop must hold strings that are not empty, not {stop!r:.80}")
    return strings


def _variables(tools: Any, enable_thinking: Any, others: Any) -> dict[str, Any]:
    """The caller's variables for the chat template."""
    if tools is not None and not (isinstance(tools, Sequence) and all(isinstance(tool, Mapping) for tool in tools)):
        raise InputError("tools must be a list of JSON schemas, as dicts")
    if others is not None and not (isinstance(others, Mapping) and all(isinstance(name, str) for name in others)):
        raise InputError("template_arguments must be a dict by name")
    named = {"tools": tools, "enable_thinking": enable_thinking}
    return {**(others or {}), **{name: value for name, value in named.items() if value is not None}}


def _messages(prompt: Any, system: str | None) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
        raise InputError("a prompt is a text, a list of messages with a role and content, or a list of tokens")
    return list(messages) if system is None else [{"role": "system", "content": system}, *messages]


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message and ("content" in message or "tool_calls" in message)


def generate(folder: str | os.PathLike[str], prompt: Prompt, **options: Any) -> Generation:
    """Load a model and answer one prompt. `options` are `Decoder`'s and those of its `generate`."""
    names = ["bits", *inspect.signature(load).parameters]
    loading = {name: options.pop(name) for name in names if name in options}
    return Decoder(folder, **loading).generate(prompt, **options)
