"""`strop run`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from strop.cli import console
from strop.cli import options as o
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.tools.datasets import FolderJob


def run(
    path: o.ModelFile,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="INPUT...", help="A .npy, image or WAV file for each input, one .npz for all, or a folder."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="Write the outputs to this .npz file, or folder.")
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Class names, one a line. Default: the model's.")
    ] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many classes to show.")] = 5,
    ray: Annotated[bool, Option("--ray", help="Spread a folder over the Ray cluster at RAY_ADDRESS.")] = False,
    mean: o.Mean = None,
    std: o.Std = None,
    sample_rate: o.SampleRate = None,
    threads: o.Threads = None,
    rounding: o.Rounding = None,
    target: o.Target = None,
    device: o.Device = None,
    shapes: o.Shapes = None,
    pins: o.Pins = None,
    as_json: o.Json = False,
) -> None:
    """Run a model on input files, or on each file in a folder."""
    from strop.runtime.model import load
    from strop.tools.datasets import FolderJob
    from strop.tools.inputs import read_lines
    from strop.tools.outputs import check_labels, save_outputs, summarize

    options = o.load_options(threads, rounding, target, device, shapes, pins)
    reader = o.input_reader(mean, std, sample_rate)
    names = read_lines(labels) if labels else []
    with console.working(f"Compiling {path.name}"):
        model = load(path, **options)
    if labels:
        check_labels(model, names)
    if inputs and len(inputs) == 1 and inputs[0].is_dir():
        _run_folder(FolderJob(path, inputs[0], output, reader, names, top, options), ray, as_json)
        return
    if ray:
        raise InputError("--ray takes a folder of inputs")
    with console.working(f"Running {path.name}"):
        results = model.run(*reader.read(model, inputs or []))
    if output:
        save_outputs(output, model, results)
    summaries = summarize(model, results, names, top)
    if as_json:
        console.say_json({"outputs": summaries})
        return
    for summary in summaries:
        console.say(f"{summary['name']}: {summary['dtype']}{summary['shape']}")
        if "top" in summary:
            console.say_table([[f"{best['score']:.4g}", _class(best)] for best in summary["top"]], indent="  ")
        else:
            console.say(f"  {_gist(summary)}")


def _run_folder(job: FolderJob, ray: bool, as_json: bool) -> None:
    names, failures = job.files(), 0
    results = job.run_on_ray(names) if ray else map(job.run, names)
    for result in console.track(f"Running {job.model_path.name}", results, len(names)):
        if "error" in result:
            failures += 1
            console.complain(f"error: {result['file']}: {result['error']}")
        if as_json:
            console.say_json(result)
        elif "outputs" in result:
            console.say(f"{result['file']}: {'; '.join(map(_gist, result['outputs']))}")
    if failures:
        console.complain(f"{failures} of {len(names)} files could not be used")
        raise Exit(2)


def _class(best: dict[str, Any]) -> str:
    return best["label"] or f"class {best['index']}"


def _gist(summary: dict[str, Any]) -> str:
    if "top" in summary:
        return f"{_class(summary['top'][0])} ({summary['top'][0]['score']:.4g})"
    if "values" in summary:
        return " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in summary["values"])
    return ", ".join(f"{key} {summary[key]:.6g}" for key in ("min", "mean", "max"))
