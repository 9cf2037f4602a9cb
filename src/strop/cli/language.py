"""The arguments and options that the commands for language models share. Annotations here are read at run time."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from strop.cli import options as o
from strop.errors import InputError

Model = Annotated[
    str, Argument(metavar="MODEL", help="A name on the Hugging Face hub, a folder of safetensors, GGUF, or an export.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="A system message.")]
Bits = Annotated[int | None, Option(metavar="8|4", help="Quantise weights that are floats.")]


def _number(help: str) -> Any:
    return Option(metavar="X", help=help)


def model_options(
    bits: Bits = None,
    threads: o.Threads = None,
    precision: o.Precision = None,
    target: o.Target = None,
    no_cache: o.NoCache = False,
) -> dict[str, Any]:
    """The keyword arguments for `Decoder` and `Transcriber`."""
    return {"bits": bits, **o.load_options(threads=threads, precision=precision, target=target, no_cache=no_cache)}


def sampling_options(
    temperature: Annotated[float | None, _number("Sample at this temperature. Default: the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample from so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, _number("Sample from the fewest tokens with this probability.")] = None,
    min_p: Annotated[float | None, _number("Sample from those with this share of the likeliest one's.")] = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="Make sampling repeatable.")] = None,
    repetition_penalty: Annotated[float | None, _number("Scale down the tokens seen so far; try 1.1.")] = None,
    presence_penalty: Annotated[float | None, _number("Take this off each token that the answer has.")] = None,
    frequency_penalty: Annotated[float | None, _number("Take this off for each time that it has it.")] = None,
    beams: Annotated[int | None, Option(metavar="N", help="Search for the likeliest answer with N beams.")] = None,
    length_penalty: Annotated[float | None, _number("Divide a beam's score by its length to this power.")] = None,
) -> dict[str, Any]:
    """The fields of `Sampling`, checked before any model compiles."""
    given = dict(locals())
    from strop.generation.sampling import Sampling

    Sampling(**given)
    return given


def answer_options(
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the answer before this; repeat it.")] = None,
    schema: Annotated[Path | None, Option(metavar="FILE", help="A JSON schema that the answer must meet.")] = None,
    tools: Annotated[Path | None, Option(metavar="FILE", help="A JSON list of tools, for the chat template.")] = None,
    thinking: Annotated[
        bool | None, Option("--thinking/--no-thinking", help="Set the chat template's enable_thinking.")
    ] = None,
) -> dict[str, Any]:
    """The other keyword arguments for `Decoder.generate`."""
    return {"stop": stop or (), "schema": _json(schema), "tools": _json(tools), "enable_thinking": thinking}


def _json(path: Path | None) -> Any:
    try:
        return json.loads(path.read_bytes()) if path else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON: {error}") from None


ModelOptions = Annotated[dict[str, Any], model_options]
SamplingOptions = Annotated[dict[str, Any], sampling_options]
AnswerOptions = Annotated[dict[str, Any], answer_options]
