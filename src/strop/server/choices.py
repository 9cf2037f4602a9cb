"""One answer of a response, whole or in chunks, as completions and chat completions spell it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from strop.generation.sampling import Logprob
from strop.generation.text.tokenizer import Tokenizer
from strop.server.tool_calls import ToolCalls

LOWEST = -9999.0  # stands for the logarithm of 0, which JSON cannot say
FINISH_REASONS = {None: None, "stop": "stop", "length": "length", "context": "length"}


class Update(NamedTuple):
    """What the answer numbered `choice` has gained; `reason` once it has ended."""

    choice: int
    text: str
    logprobs: Sequence[Logprob] | None
    reason: str | None


class CompletionChoice:
    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._offset = tokenizer, 0

    def whole(self, update: Update) -> dict[str, Any]:
        logprobs = None if update.logprobs is None else self._logprobs(update.logprobs)
        reason = FINISH_REASONS[update.reason]
        return {"index": update.choice, "text": update.text, "logprobs": logprobs, "finish_reason": reason}

    def chunks(self, update: Update) -> list[dict[str, Any]]:
        return [self.whole(update)]

    def _logprobs(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        texts, offsets = [self._text(each.token) for each in logprobs], []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        tops = [each.top | {each.token: each.logprob} for each in logprobs]
        return {
            "tokens": texts,
            "token_logprobs": [max(each.logprob, LOWEST) for each in logprobs],
            "top_logprobs": [{self._text(token): max(value, LOWEST) for token, value in top.items()} for top in tops],
            "text_offset": offsets,
        }

    def _text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class ChatChoice:
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, has_tools: bool) -> None:
        self._tokenizer, self._has_begun = tokenizer, False
        self._calls = ToolCalls() if has_tools else None

    def whole(self, update: Update) -> dict[str, Any]:
        text, calls = self._split(update)
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text.strip() or None, "tool_calls": calls}
        return self._choice(update, {"message": message}, update.logprobs, _reason(update, calls))

    def chunks(self, update: Update) -> list[dict[str, Any]]:
        text, calls = self._split(update)
        chunks = []
        if not self._has_begun:
            self._has_begun = True
            chunks.append(self._choice(update, {"delta": {"role": "assistant", "content": ""}}))
        if text or update.logprobs:
            chunks.append(self._choice(update, {"delta": {"content": text}}, update.logprobs))
        if calls:
            numbered = [{"index": i, **call} for i, call in enumerate(calls)]
            chunks.append(self._choice(update, {"delta": {"tool_calls": numbered}}))
        if update.reason:
            chunks.append(self._choice(update, {"delta": {}}, None, _reason(update, calls)))
        return chunks

    def _split(self, update: Update) -> tuple[str, list[dict[str, Any]]]:
        """The update's text, and at the end the answer's calls of tools."""
        if self._calls is None:
            return update.text, []
        text = self._calls.add(update.text)
        rest, calls = self._calls.finish() if update.reason else ("", [])
        return text + rest, calls

    def _choice(
        self, update: Update, content: Any, logprobs: Sequence[Logprob] | None = None, reason: str | None = None
    ) -> dict[str, Any]:
        described = None
        if logprobs is not None:
            described = {"content": [self._with_alternatives(each) for each in logprobs], "refusal": None}
        return {"index": update.choice, **content, "logprobs": described, "finish_reason": reason}

    def _with_alternatives(self, logprob: Logprob) -> dict[str, Any]:
        top = [self._token(token, value) for token, value in logprob.top.items()]
        return self._token(logprob.token, logprob.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = self._tokenizer.token_bytes(token)
        return {"token": spelled.decode(errors="replace"), "logprob": max(logprob, LOWEST), "bytes": list(spelled)}


def _reason(update: Update, calls: Sequence[Any]) -> str | None:
    return "tool_calls" if calls and update.reason == "stop" else FINISH_REASONS[update.reason]
