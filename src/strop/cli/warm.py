"""`strop warm`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from strop.cli import console, language
from strop.cli import options as o
from strop.errors import ModelError
from strop.tools.text import amount

if TYPE_CHECKING:
    from strop.tools.inputs import InputReader


def warm(
    paths: Annotated[list[Path], Argument(metavar="MODEL...", help="Model files, or language or speech models.")],
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="NAME", help="An instruction set; repeat it. Default: host, and avx2 or neon."),
    ] = None,
    threads: Annotated[
        list[int] | None, Option(min=1, metavar="N", help="A number of threads; repeat it. Default: 1, 4 and 16.")
    ] = None,
    rounding: o.Rounding = None,
    precision: o.Precision = None,
    bits: language.Bits = None,
    shapes: o.Shapes = None,
    skip_padding: o.SkipPadding = False,
    samples: Annotated[
        list[Path] | None,
        Option("--input", "-i", metavar="FILE", help="The inputs of a call, if the code depends on them; repeat it."),
    ] = None,
    *,
    reader: o.Reader,
    as_json: o.Json = False,
) -> None:
    """Compile models into the cache ahead of time.

    Every user can read what it stores, so that a container starts without compiling.
    """
    from strop.runtime import warmed
    from strop.storage import catalog

    options = o.load_options(rounding=rounding, precision=precision, shapes=shapes, skip_padding=skip_padding)
    with warmed.warm(targets or (), threads or ()) as folder:
        for path in paths:
            with console.working(f"Compiling {path.name}"):
                if path.is_dir() or path.suffix == ".gguf":
                    _load_language_model(path, options | {"bits": bits})
                else:
                    _load_all(path, options, samples or [], reader)
    size = catalog.size(folder)
    if as_json:
        console.say_json({"folder": str(folder), "bytes": size})
    else:
        console.say(f"{folder} holds {amount(size, 'B')}")


def _load_language_model(path: Path, options: dict[str, Any]) -> None:
    if path.is_dir() and not any(any(path.glob(name)) for name in ("config.json", "tokenizer.json", "*.gguf")):
        raise ModelError(f"{path} is not a language model's folder, having no config.json; name the model files in it")
    from strop.generation.folder import is_speech_model  # only now, since it needs an extra

    if is_speech_model(path):
        _load_transcriber(path, options)
    else:
        _load_decoder(path, options)


def _load_transcriber(folder: Path, options: dict[str, Any]) -> None:
    import numpy as np

    from strop.speech import Transcriber

    second_of_silence = np.zeros(16000, np.float32)
    list(Transcriber(folder, **options).transcribe(second_of_silence, retry=False))


def _load_decoder(path: Path, options: dict[str, Any]) -> None:
    from strop.generation import Decoder

    decoder = Decoder(path, **options)
    context = decoder.context([0, 0] if decoder.has_encoder else None)
    for tokens in ([0, 0], [0]):  # a prompt and a step, which some exports run differently
        context.extend(tokens)


def _load_all(path: Path, options: dict[str, Any], samples: list[Path], reader: InputReader) -> None:
    """Compile each signature, for the sizes that the file suggests and for all others, and run the samples."""
    from strop.runtime.model import load

    model = load(path, **options)
    for sample in samples:
        model.run(*reader.read(model, [sample]))
    for each in (model, *map(model.entry, model.graph.entries)):
        try:
            needs = each.general_plan().needs
        except ModelError:  # it takes only the sizes that the file suggests
            continue
        if needs and not samples:
            console.complain(f"warning: the code of {path} depends on its inputs; pass typical ones with --input")
