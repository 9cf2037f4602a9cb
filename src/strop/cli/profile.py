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
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")] = None,
    html: o.Html = None,
    inputs: o.Inputs = None,
    seed: o.Seed = 0,
    mean: o.Mean = None,
    std: o.Std = None,
    sample_rate: o.SampleRate = None,
    threads: o.Threads = None,
    rounding: o.Rounding = None,
    target: o.Target = None,
    device: o.Device = None,
    shapes: o.Shapes = None,
    as_json: o.Json = False,
) -> None:
    """Time each fused layer, against this machine's peaks."""
    from strop.files import write_whole
    from strop.runtime.model import load
    from strop.runtime.peaks import peaks
    from strop.tools.profile import chrome_trace, describe_profile
    from strop.tools.report import profile_page

    with console.working(f"Profiling {path.name}"):
        model = load(path, **o.load_options(threads, rounding, target, device, shapes))
        measured = model.profile(*o.input_reader(mean, std, sample_rate).read_or_seed(model, inputs, seed))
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
    console.say(
        f"{len(layers)} layers add up to {duration(sum(layer['seconds'] for layer in layers))}; "
        f"an unprofiled call takes {duration(report['seconds'])} on {report['threads']} thread(s), "
        f"with an arena of {amount(report['arena_bytes'], 'B')}"
    )


def _row(layer: dict[str, Any]) -> list[str]:
    others = [name for name in layer["fused"] if name != layer["name"]]
    return [
        duration(layer["seconds"]),
        f"{layer['share']:.1%}",
        f"{layer['macs_per_second'] / 1e9:.1f}" if layer["macs"] else "-",
        f"{layer['of_peak']:.0%}",
        layer["limit"],
        layer["kernel"],
        " + ".join(map(_short, [layer["name"], *others])),
    ]


def _short(name: str) -> str:
    """TensorFlow's converter names a node after all that it merged into it, with semicolons between."""
    return name.partition(";")[0] if len(name) > 100 else name
