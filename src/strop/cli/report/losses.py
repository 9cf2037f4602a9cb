"""What a quantised model has lost, for a terminal, as JSON and as a page."""

from __future__ import annotations

from pathlib import Path

from strop.cli import console
from strop.cli.report import losses_page
from strop.files import write_whole
from strop.tools.quantize.compare import Report
from strop.tools.text import amount, duration

MOST_OUTPUTS, MOST_LAYERS = 8, 5


def show_losses(report: Report, title: str, html: Path | None, as_json: bool) -> None:
    if html:
        write_whole(html, losses_page(title, report.as_data()))
    if as_json:
        console.say_json(report.as_data())
        return
    console.say(title)
    costs = [["size", *[amount(size, "B") for size in report.sizes]]] if report.sizes else []
    costs += [["time in strop", *map(duration, report.seconds)]] if report.seconds else []
    console.say_table([["", "float", "quantised"], *costs], "<>>", "  ")
    if report.scales:
        console.say("Integer inputs and outputs")
        rows = [[name, f"{scale:.9g}", zero] for name, (scale, zero) in report.scales.items()]
        console.say_table([["", "scale", "zero point"], *rows], "<>>", "  ")
    if report.outputs:
        _say_outputs(report)
    if layers := report.worst_layers(MOST_LAYERS):
        floats = sum(layer.type == "float32" for layer in report.layers)
        console.say(f"Layers that lose most, of {len(report.layers)} ({floats} in float)")
        console.say_table([[_percent(x.error), x.type, x.op, x.name[-80:]] for x in layers], ">", "  ")


def _say_outputs(report: Report) -> None:
    console.say(f"Outputs, on {report.samples} sample(s){' that were held out' if report.held_out else ''}")
    rows = [["", "error", "dB", "largest", "same top class"]]
    for output in report.outputs[:MOST_OUTPUTS]:
        agreement = "" if output.top_class is None else f"{output.top_class:.1%}"
        rows.append([output.name, _percent(output.error), f"{output.decibels:.1f}", f"{output.largest:.3g}", agreement])
    if others := report.outputs[MOST_OUTPUTS:]:
        rows.append([f"the worst of {len(others)} more", _percent(max(output.error for output in others)), "", "", ""])
    console.say_table(rows, "<>>>>", "  ")


def _percent(share: float) -> str:
    return f"{share:.2%}"
