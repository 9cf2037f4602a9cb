"""`strop profile`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from strop.cli import console
from strop.cli import options as o
from strop.tools.text import amount, duration, to_json


def profile(
    path: o.ModelFile,
    top: Annotated[int | None, Option(min=1, metavar="N", help="List only the slowest layers, slowest first.")] = None,
    trace: Annotated[Path | None, o.destination(help="Write a Chrome trace, for Perfetto.")] = None,
    candidates: Annotated[
        bool, Option("--candidates", help="List the kernels that each layer was chosen from.")
    ] = False,
    html: o.Html = None,
    inputs: o.Inputs = None,
    seed: o.Seed = 0,
    *,
    reader: o.Reader,
    options: o.LoadOptions,
    as_json: o.Json = False,
) -> None:
    """Time each fused layer, against this machine's peaks."""
    from strop.cli.report import profile_page
    from strop.cli.report.profile_data import chrome_trace, describe_profile
    from strop.files import write_whole
    from strop.runtime.model import load
    from strop.runtime.peaks import peaks

    with console.working(f"Profiling {path.name}"):
        model = load(path, **options)
        measured = model.profile(*reader.read_or_seed(model, inputs, seed))
        report = describe_profile(path.name, measured, peaks(model.options.target), model.options.threads)
        if trace:
            write_whole(trace, to_json(chrome_trace(report)))
        if html:
            write_whole(html, profile_page(report, [layer.assembly() for layer in measured.layers]))
    if as_json:
        console.say_json(report)
        return
    layers = report["layers"]
    shown = sorted(layers, key=lambda layer: -layer["seconds"])[:top] if top else layers
    console.say_table([["time", "share", "GMAC/s", "of peak", "limit", "kernel", "layer"], *map(_row, shown)], ">>>>")
    for choice in (choice for layer in shown for choice in layer["choices"] if candidates):
        rows = [
            [f"{cycles:.0f}", f"{name} (chosen)" if name == choice["chosen"] else name]
            for name, cycles in choice["cycles"].items()
        ]
        console.say_table([["cycles", _short(choice["layer"])], *rows], ">")
    console.say(
        f"{len(layers)} layers add up to {duration(sum(layer['seconds'] for layer in layers))}; "
        f"an unprofiled call takes {duration(report['seconds'])} on {report['threads']} thread(s), "
        f"with an arena of {amount(report['arena_bytes'], 'B')}"
    )


def _row(layer: dict[str, Any]) -> list[str]:
    names = list(dict.fromkeys([layer["name"], *layer["fused"]]))
    return [
        duration(layer["seconds"]),
        f"{layer['share']:.1%}",
        f"{layer['macs_per_second'] / 1e9:.1f}" if layer["macs"] else "-",
        f"{layer['of_peak']:.0%}",
        layer["limit"],
        _joined(layer["kernel"].split(" + "), 40),
        _joined(list(map(_short, names)), 80),
    ]


def _joined(names: list[str], width: int) -> str:
    """The names on one line if they fit, else the first and a count of the rest."""
    text = " + ".join(names)
    return text if len(text) <= width or len(names) == 1 else f"{names[0]} (+{len(names) - 1})"


def _short(name: str) -> str:
    """A long node name, cut to its first part. TensorFlow's converter joins merged nodes' names with semicolons."""
    return name.partition(";")[0] if len(name) > 100 else name
