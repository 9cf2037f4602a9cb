"""Requests for completions and chat completions, as arguments of `Decoder.generate`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from strop.generation.sampling import Sampling
from strop.server.errors import ApiError
from strop.server.fields import Fields

MOST_CHOICES = 16  # answers that one request may ask for
MOST_ALTERNATIVES = 20  # log-probabilities beside each token's
MOST_STOPS, LONGEST_STOP = 64, 1000
MOST_MESSAGES = 10_000
NOTES = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # which do not bear on the answer
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


@dataclass
class TextRequest:
    """Each of the `prompts` gets `count` answers."""

    prompts: list[Any]
    count: int
    options: dict[str, Any]
    streams: bool
    streams_usage: bool


def read_completion(fields: Fields) -> TextRequest:
    prompt = fields.require("prompt", str, list)
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    for name, harmless in (("echo", False), ("suffix", ""), ("best_of", 1)):
        fields.choice(name, harmless)
    options = {
        "chat": False,
        "max_tokens": fields.count("max_tokens", 0, default=16),
        "logprobs": fields.count("logprobs", 0, MOST_ALTERNATIVES),
    }
    return _request(fields, prompt if is_several else [prompt], options)


def read_chat(fields: Fields) -> TextRequest:
    listed = fields.require("messages", list)
    if not 0 < len(listed) <= MOST_MESSAGES:
        raise fields.error("messages", f"must hold from 1 to {MOST_MESSAGES} messages")
    messages = [_message(Fields(each, f"messages[{i}]")) for i, each in enumerate(listed)]
    for name, harmless in (("store", False), ("parallel_tool_calls", True), ("modalities", ["text"])):
        fields.choice(name, harmless)
    fields.choice("service_tier", "auto", "default")
    tools, uses_tools = fields.take("tools", list), fields.choice("tool_choice", "auto", "none") == "auto"
    alternatives, wants_logprobs = fields.count("top_logprobs", 0, MOST_ALTERNATIVES), fields.take("logprobs", bool)
    if alternatives and not wants_logprobs:
        raise fields.error("top_logprobs", "needs logprobs to be true")
    options = {
        "max_tokens": fields.count("max_completion_tokens", 1, default=fields.count("max_tokens", 1)),
        "logprobs": (alternatives or 0) if wants_logprobs else None,
        "tools": tools if tools and uses_tools else None,
        "enable_thinking": fields.take("enable_thinking", bool),
        "template_arguments": fields.take("chat_template_kwargs", dict),
    }
    return _request(fields, [messages], options)


def _request(fields: Fields, prompts: list[Any], options: dict[str, Any]) -> TextRequest:
    """With the fields that both kinds of request have."""
    count = fields.count("n", 1, MOST_CHOICES, default=1)
    if count * len(prompts) > MOST_CHOICES:
        raise fields.error("prompt", f"and n together ask for more than {MOST_CHOICES} answers")
    options |= _sampling(fields) | {"stop": _stop(fields), "schema": _schema(fields.inner("response_format"))}
    streams, stream_options = fields.take("stream", bool, default=False), fields.inner("stream_options")
    streams_usage = stream_options.take("include_usage", bool, default=False)
    stream_options.choice("include_obfuscation", False)
    stream_options.finish()
    for name in NOTES:
        fields.take(name)
    fields.finish()
    return TextRequest(prompts, count, options, streams, streams_usage)


def _sampling(fields: Fields) -> dict[str, Any]:
    """Every field of `Sampling` but `logprobs`, under its own name. `Sampling` checks the values."""
    beams = fields.count("beams", 1, MOST_CHOICES, default=1)
    seed, bias = fields.take("seed", int), fields.take("logit_bias", dict)
    if bias and not all(token.isdecimal() and len(token) < 10 for token in bias):
        raise fields.error("logit_bias", "must have tokens' numbers as its keys")
    options = {
        "beams": beams,
        "temperature": fields.take("temperature", default=None if beams > 1 else 1),
        "seed": None if seed is None else seed % 2**64,
        "logit_bias": {int(token): amount for token, amount in bias.items()} if bias else None,
    }
    names = [option.name for option in dataclasses.fields(Sampling) if option.name != "logprobs"]
    options = {name: fields.take(name) for name in names} | options
    if options["top_p"] == 0:  # which the protocol allows, for the likeliest token alone
        options |= {"top_p": None, "top_k": 1}
    return options


def _stop(fields: Fields) -> list[str]:
    stop = fields.take("stop", str, list, default=[])
    strings = [stop] if isinstance(stop, str) else stop
    if len(strings) > MOST_STOPS or any(not isinstance(each, str) or len(each) > LONGEST_STOP for each in strings):
        raise fields.error("stop", f"must be at most {MOST_STOPS} strings, of at most {LONGEST_STOP} characters")
    return strings


def _schema(response_format: Fields) -> dict[str, Any] | None:
    kind = response_format.choice("type", "text", "json_object", "json_schema")
    schema = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        described = response_format.inner("json_schema")
        schema = described.require("schema", dict)
        for name in ("name", "description", "strict"):
            described.take(name)
        described.finish()
    response_format.finish()
    return schema


def _message(fields: Fields) -> dict[str, Any]:
    """A message in the form that chat templates expect."""
    if (role := fields.require("role", str)) not in ROLES:
        raise fields.error("role", f"must be one of {', '.join(ROLES)}")
    calls = fields.take("tool_calls", list)
    content = fields.take("content", str, list, default="") if calls else fields.require("content", str, list)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise fields.error("content", "may hold only parts of the type text")
        content = "\n".join(part["text"] for part in content)
    message = {"role": ROLES[role], "content": content}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    for name in ("name", "tool_call_id", "reasoning_content"):
        if (text := fields.take(name, str)) is not None:
            message[name] = text
    fields.choice("annotations", [])
    fields.take("parsed")  # the openai package's own copy of the content
    fields.finish()
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    """The protocol has a call's arguments as JSON text, and templates take them as an object."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        raise ApiError(400, "each of a message's tool_calls must be an object with a function", "messages")
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        function = function | {"arguments": json.loads(function.get("arguments", ""))}
    return call | {"function": function}
