"""`strop transcribe`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from strop.cli import console
from strop.cli import options as o
from strop.cli.language import ModelOptions
from strop.errors import InputError
from strop.files import write_whole
from strop.tools.text import to_json

FORMATS = ("text", "json", "srt", "vtt")


def transcribe(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Whisper: its name on the Hugging Face hub, or its folder.")
    ],
    file: Annotated[str, Argument(metavar="FILE", help="Audio or video in any usual format; - is standard input.")],
    *,
    language: Annotated[str | None, Option(metavar="CODE", help="Such as de. Default: detect it.")] = None,
    translate: Annotated[bool, Option("--translate", help="Write English, whatever is spoken.")] = False,
    beams: Annotated[int | None, Option(min=1, metavar="N", help="Search with N beams. Default: 1.")] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Words that the model should expect.")] = None,
    format: Annotated[
        str | None, Option(metavar="|".join(FORMATS), help="Default: by the output's suffix, else text.")
    ] = None,
    output: Annotated[
        Path | None, o.destination("--output", "-o", help="Write to this file, once it is whole.")
    ] = None,
    loading: ModelOptions,
    as_json: o.Json = False,
) -> None:
    """Write down what is said in a recording, as it is recognised."""
    from strop.speech import Transcriber, transcript
    from strop.speech.audio import Recording

    suffix = output.suffix[1:].lower() if output else ""
    format = "json" if as_json else format or (suffix if suffix in FORMATS else "text")
    if format not in FORMATS:
        raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
    if output and output.exists() and file != "-" and output.samefile(file):
        raise InputError(f"{output} is the recording itself; give another --output")
    recording = Recording(sys.stdin.buffer.read() if file == "-" else file)
    next(recording.blocks())  # a bad file is refused before the model is fetched or compiled
    transcriber = Transcriber(model, **loading)
    with _progress_bar("Transcribing, in seconds") as progress:
        result = transcriber.transcribe(
            recording, language=language, beams=beams, translate=translate, prompt=prompt, progress=progress
        )
        if format == "json":
            pieces = iter([to_json(transcript.described(result)) + "\n"])
        else:
            pieces = transcript.FORMATS[format](result)
        if output:
            write_whole(output, "".join(pieces))
        else:  # whole lines at a time, since under the progress bar each write ends one
            console.say_as_it_comes(pieces, end="")


@contextmanager
def _progress_bar(what: str) -> Iterator[Callable[[float, float | None], None]]:
    """A bar that appears once the total is known."""
    advance, shown = None, 0

    def progress(done: float, total: float | None) -> None:
        nonlocal advance, shown
        if total is not None:
            advance = advance or stack.enter_context(console.working(what, int(total)))
            for _ in range(shown, int(done)):
                advance()
            shown = int(done)

    with ExitStack() as stack:
        yield progress
