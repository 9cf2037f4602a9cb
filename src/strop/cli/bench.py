"""`strop bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from strop.cli import console
from strop.cli import options as o
from strop.tools.text import duration

if TYPE_CHECKING:
    from strop.tools.bench import Result


def bench(
    paths: Annotated[list[Path], Argument(metavar="MODEL", help="The models to time.")],
    against: Annotated[str, Option(metavar="PEERS", help="The runtimes to time.")] = "litert,onnxruntime,openvino",
    seconds: Annotated[
        float, Option(min=0, max=3600, metavar="S", help="How long to time each runtime on each model.")
    ] = 1,
    check: Annotated[bool, Option(help="Verify the outputs first.")] = True,
    inputs: o.Inputs = None,
    seed: o.Seed = 0,
    *,
    reader: o.Reader,
    options: o.LoadOptions,
    as_json: o.Json = False,
) -> None:
    """Check models' outputs, then time strop and its peers."""
    from strop.runtime.model import load
    from strop.tools.bench import bench, mean_ratios

    peers = against.replace(",", " ").split()
    results = []
    for path in console.track("Timing", paths, len(paths)):
        arrays = reader.read_or_seed(load(path, **options), inputs, seed)
        results.append(bench(path, arrays, peers, seconds, check=check, **options))
        if not as_json:
            _show(results[-1])
    means = mean_ratios(results)
    if as_json:
        console.say_json({"models": [result.as_dict() for result in results], "geometric_means": means})
    elif means and len(results) > 1:
        console.say("Geometric means")
        console.say_table(list(_in_words(means).items()), indent="  ")
    if any(result.agrees is False for result in results):
        raise Exit(1)


def _in_words(ratios: dict[str, float]) -> dict[str, str]:
    return {name: f"strop is {ratio:.2f}x as fast" for name, ratio in ratios.items()}


def _show(result: Result) -> None:
    verdict = f"FAILED: {result.check}" if result.agrees is False else result.check
    console.say(f"{result.model}, {result.threads} thread(s): {verdict}")
    ratios = _in_words(result.ratios)
    rows = [[name, duration(seconds), ratios.get(name, "")] for name, seconds in result.seconds.items()]
    console.say_table(rows + [[name, "-", reason] for name, reason in result.passed_over.items()], "<>", indent="  ")
