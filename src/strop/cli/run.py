"""`strop run`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from strop.cli import console
from strop.cli import options as o
from strop.errors import InputError
from strop.files import check_destination

if TYPE_CHECKING:
    from strop.cli.datasets import FolderJob


def run(
    path: o.ModelFile,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="INPUT", help="A .npy, image or WAV file for each input, one .npz for all, or a folder."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="Write the outputs to this .npz file, or folder.")
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Class names, one a line, perhaps numbered. Default: the model's.")
    ] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many classes to show.")] = 5,
    ray: Annotated[bool, Option("--ray", help="Spread a folder over the Ray cluster at RAY_ADDRESS.")] = False,
    *,
    reader: o.Reader,
    options: o.LoadOptions,
    as_json: o.Json = False,
) -> None:
    """Run a model on input files, or on each file in a folder."""
    from strop.cli.datasets import FolderJob
    from strop.cli.summaries import check_labels, save_outputs, summarize, summary_lines
    from strop.runtime.model import load
    from strop.tools.inputs import read_lines

    folder = inputs[0] if inputs and len(inputs) == 1 and inputs[0].is_dir() else None
    if ray and not folder:
        raise InputError("--ray takes a folder of inputs")
    if output and not folder:
        check_destination(output)
    names = read_lines(labels) if labels else []
    with console.working(f"Compiling {path.name}"):
        model = load(path, **options)
    if labels:
        check_labels(model, names)
    if folder:
        _run_folder(FolderJob(path, folder, output, reader, names, top, options), ray, as_json)
        return
    with console.working(f"Running {path.name}"):
        results = model.run(*reader.read(model, inputs or []))
    if output:
        save_outputs(output, model, results)
    summaries = summarize(model, results, names, top)
    if as_json:
        console.say_json({"outputs": summaries})
    else:
        console.say(*summary_lines(summaries))


def _run_folder(job: FolderJob, ray: bool, as_json: bool) -> None:
    from strop.cli.summaries import gist

    names, failures = job.files(), 0
    results = job.run_on_ray(names) if ray else map(job.run, names)
    for result in console.track(f"Running {job.model_path.name}", results, len(names)):
        if "error" in result:
            failures += 1
            console.complain(f"error: {result['file']}: {result['error']}")
        if as_json:
            console.say_json(result)
        elif "outputs" in result:
            console.say(f"{result['file']}: {gist(result['outputs'])}")
    if failures:
        console.complain(f"{failures} of {len(names)} files could not be used")
        raise Exit(2)
