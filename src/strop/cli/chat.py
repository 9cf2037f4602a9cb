"""`strop chat`."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from strop.cli import console, language
from strop.cli.generate import ENDINGS
from strop.errors import InputError

GREETING = "Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves. End a line with \\ to go on."


def chat(
    model: language.Model,
    *,
    system: language.System = None,
    max_tokens: Annotated[int | None, Option(min=1, metavar="N", help="The most tokens in an answer.")] = None,
    sampling: language.SamplingOptions,
    answering: language.AnswerOptions,
    loading: language.ModelOptions,
) -> None:
    """Hold a conversation with a language model. Nothing of it is stored."""
    from strop.generation import Decoder

    decoder = Decoder(model, **loading)
    if not decoder.tokenizer.templates:
        raise InputError(f"{model} has no chat template, so it cannot hold a conversation; use `strop generate`")
    options = {"system": system, "max_tokens": max_tokens, **sampling, **answering}
    messages: list[dict[str, str]] = []
    for text in _user_messages():
        if text == "/clear":
            messages.clear()
            continue
        question = {"role": "user", "content": text}
        try:
            answer = _answer(decoder, [*messages, question], options)
        except InputError as error:
            console.complain(f"error: {error}; /clear starts again")
        else:
            if answer:
                messages += [question, {"role": "assistant", "content": answer}]


def _answer(decoder: Any, messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    """Print the model's turn, and give as much of it as was printed."""
    pieces = []

    def noted(answer: Iterator[str]) -> Iterator[str]:
        for piece in answer:
            pieces.append(piece)
            yield piece

    try:
        answer = decoder.generate(messages, **options)
        console.say_as_it_comes(noted(answer))
        if answer.reason in ENDINGS:
            console.complain(f"({ENDINGS[answer.reason]})")
    except KeyboardInterrupt:
        console.say("")
        console.complain("(stopped)")
    return "".join(pieces)


def _user_messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that a stray byte refuses one message, and not the conversation
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_terminal:
        with contextlib.suppress(ImportError):  # Windows' console edits lines by itself
            import readline  # noqa: F401
        console.complain(GREETING)
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_terminal else "").removeprefix("\ufeff")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            console.say("")
            lines.clear()
            continue
        lines.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        text, lines = "\n".join(lines).strip(), []
        if text == "/exit":
            return
        if text:
            yield text
