"""Finds calls of tools in an answer, in the form that Qwen, Hermes and SmolLM3 write: JSON in `<tool_call>` tags."""

from __future__ import annotations

import json
import secrets
from typing import Any

from strop.generation.text.pieces import StopStrings
from strop.generation.text.template import template_for
from strop.generation.text.tokenizer import Tokenizer

OPENING, CLOSING = "<tool_call>", "</tool_call>"


def writes_calls(tokenizer: Tokenizer) -> bool:
    """Whether the model's template asks for calls in this form."""
    template = template_for(tokenizer, with_tools=True)
    is_json = "<function=" not in template and "<arg_key>" not in template
    return OPENING in template and is_json and OPENING in tokenizer.decode(tokenizer.encode(OPENING, framed=False))


class ToolCalls:
    """Lets through the text before the first call, and keeps the rest for the end."""

    def __init__(self) -> None:
        self._opening, self._later = StopStrings([OPENING]), list[str]()

    def add(self, piece: str) -> str:
        if self._opening.found:
            self._later.append(piece)
            return ""
        return self._opening.add(piece)

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The text that was kept back, and the calls. What is not a well-formed call stays text."""
        first, *parts = "".join([self._opening.found or "", self._opening.held, *self._later]).split(OPENING)
        texts, calls = [first], []
        for part in parts:
            inside, _, after = part.partition(CLOSING)
            if call := _call(inside):
                calls.append(call)
                texts.append(after.strip())
            else:
                texts.append(OPENING + part)
        return "".join(texts), calls


def _call(text: str) -> dict[str, Any] | None:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": call["name"], "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
