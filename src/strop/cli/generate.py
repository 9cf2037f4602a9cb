"""`strop generate`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from strop.cli import console
from strop.cli import options as o

if TYPE_CHECKING:
    from strop.generation import Generation

ENDINGS = {"length": "cut short by --max-tokens", "context": "cut short by the end of the model's context"}


def generate(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="A decoder from optimum or onnxruntime-genai, or a model file in it.")
    ],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message; - reads it from standard input.")],
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The most tokens to write.")] = 256,
    temperature: Annotated[
        float | None, Option(metavar="X", help="Sample at this temperature. Default: take the likeliest token.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample from so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(metavar="X", help="Sample from the fewest with this probability.")] = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="Make sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the answer before this; repeat it.")] = None,
    threads: o.Threads = None,
    precision: o.Precision = None,
    target: o.Target = None,
    as_json: o.Json = False,
) -> None:
    """Write a language model's answer to a prompt, as it comes."""
    from strop.generation import Decoder
    from strop.generation.sampling import Sampler

    Sampler(temperature, top_k, top_p, seed)  # refuses bad values before the model compiles
    prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    with console.working(f"Compiling {folder.name}"):
        decoder = Decoder(folder, **o.load_options(threads=threads, precision=precision, target=target))
    answer = decoder.generate(
        prompt,
        system=system,
        chat=not raw,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
    )
    if as_json:
        fields = ("text", "tokens", "prompt_tokens", "reason", "prompt_speed", "speed")
        console.say_json({name: getattr(answer, name) for name in fields})
    else:
        console.say_as_it_comes(answer)
        console.complain(_speeds(answer))


def _speeds(answer: Generation) -> str:
    parts = [("prompt", answer.prompt_tokens, answer.prompt_speed), ("answer", answer.tokens, answer.speed)]
    notes = [
        f"{name}: {len(tokens)} tokens" + (f", {speed:.0f} a second" if speed else "") for name, tokens, speed in parts
    ]
    return "; ".join([*notes, *filter(None, [ENDINGS.get(answer.reason or "")])])
