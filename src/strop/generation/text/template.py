"""Chat templates, rendered as transformers renders them."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.sandbox

from strop.errors import InputError, ModelError
from strop.generation.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]


def template_for(tokenizer: Tokenizer, with_tools: bool) -> str:
    """The text of the chat template that serves a conversation."""
    templates = tokenizer.templates
    if with_tools and "tool_use" in templates:
        return templates["tool_use"]
    if "default" in templates:
        return templates["default"]
    if templates:
        raise InputError(f"the model has no default chat template, only {', '.join(map(repr, templates))}")
    raise InputError("the model has no chat template; give the prompt as plain text")


def render(tokenizer: Tokenizer, messages: Messages, arguments: Mapping[str, Any]) -> str:
    """The conversation so far, and the start of the model's turn."""
    variables = {"tools": None, "documents": None, "add_generation_prompt": True, **tokenizer.special, **arguments}
    source = template_for(tokenizer, variables["tools"] is not None)
    try:
        return _compiled(source).render(variables, messages=messages)
    except InputError:
        raise
    except (jinja2.TemplateSyntaxError, jinja2.sandbox.SecurityError) as error:
        raise ModelError(f"the model's chat template failed: {error}") from None
    except Exception as error:  # a template is a program, which unforeseen messages may break in any way
        raise InputError(f"the chat template failed on these messages: {error}") from None


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the model's own words for training. Here it only gives them a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    """A template with the settings and functions that templates take for granted."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")
