"""`strop generate`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from strop.cli import console, language
from strop.cli import options as o

if TYPE_CHECKING:
    from strop.generation import Generation

ENDINGS = {"length": "cut short by --max-tokens", "context": "cut short by the end of the model's context"}


def generate(
    model: language.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message; - reads it from standard input.")],
    *,
    system: language.System = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The most tokens to write.")] = 256,
    sampling: language.SamplingOptions,
    answering: language.AnswerOptions,
    logprobs: Annotated[
        int | None, Option(min=0, metavar="N", help="With --json, give log-probabilities, and N alternatives.")
    ] = None,
    loading: language.ModelOptions,
    as_json: o.Json = False,
) -> None:
    """Write a language model's answer to a prompt, as it comes."""
    from strop.generation import Decoder

    prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    answer = Decoder(model, **loading).generate(
        prompt, system=system, chat=not raw, max_tokens=max_tokens, logprobs=logprobs, **sampling, **answering
    )
    if as_json:
        fields = ("text", "tokens", "prompt_tokens", "reason", "prompt_speed", "speed")
        result = {name: getattr(answer, name) for name in fields}
        if logprobs is not None:
            result["logprobs"] = [each._asdict() for each in answer.logprobs]
        console.say_json(result)
    else:
        console.say_as_it_comes(answer)
        console.complain(_speeds(answer))


def _speeds(answer: Generation) -> str:
    notes = [
        f"prompt: {_rate(len(answer.prompt_tokens), answer.prompt_speed)}",
        f"answer: {_rate(len(answer.tokens), answer.speed)}",
    ]
    if answer.reason in ENDINGS:
        notes.append(ENDINGS[answer.reason])
    return "; ".join(notes)


def _rate(count: int, speed: float | None) -> str:
    return f"{count} tokens, {speed:.0f} a second" if speed else f"{count} tokens"
