"""`strop inspect`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from strop.cli import console
from strop.cli import options as o
from strop.tools.text import amount


def inspect(
    path: o.ModelFile,
    graph: Annotated[bool, Option("--graph", help="Also list every node.")] = False,
    partitions: Annotated[
        bool, Option("--partitions", help="Also show which device takes each node, and why.")
    ] = False,
    threads: o.Threads = None,
    rounding: o.Rounding = None,
    target: o.Target = None,
    device: o.Device = None,
    shapes: o.Shapes = None,
    pins: o.Pins = None,
    as_json: o.Json = False,
) -> None:
    """Show a model's inputs, outputs, operators, MACs and arena size."""
    from strop.tools.describe import describe_model

    with console.working(f"Compiling {path.name}"):
        facts = describe_model(
            path, graph, partitions, **o.load_options(threads, rounding, target, device, shapes, pins)
        )
    if as_json:
        console.say_json(facts)
        return
    console.say(f"{path}: {facts['format']}, {amount(facts['file_bytes'], 'B')}")
    for side in ("inputs", "outputs"):
        console.say(side.title())
        console.say_table(list(map(_tensor_row, facts[side])), indent="  ")
    console.say("Operators")
    console.say_table([[count, op] for op, count in facts["operators"].items()], ">", indent="  ")
    if facts["macs"] is None:
        console.say("MACs and arena size depend on the inputs or the device; `strop profile` measures them")
    else:
        sizes = "".join(f", with {name} as {shape}" for name, shape in facts["sized_for"].items())
        console.say(f"{amount(facts['macs'], 'MAC')} a call, in an arena of {amount(facts['arena_bytes'], 'B')}{sizes}")
    if not facts["native"]:
        console.say("Some of it runs outside generated code")
    for number, region in enumerate(facts.get("partitions", [])):
        console.say(f"Region {number} on {region['device']}: {region['inputs']} -> {region['outputs']}")
        console.say_table([[node["op"], node["reason"], node["name"]] for node in region["nodes"]], indent="  ")
    if graph:
        console.say(*facts["graph"].split("\n"))


def _tensor_row(tensor: dict[str, Any]) -> list[str]:
    shape = "..." if tensor["shape"] is None else ", ".join(map(str, tensor["shape"]))
    scales, zeros = tensor.get("scale", []), tensor.get("zero_point", [])
    single = f"scale {scales[0]:.6g}, zero point {zeros[0]}" if len(scales) == 1 else ""
    return [tensor["name"], f"{tensor['dtype']}[{shape}]", f"{len(scales)} scales" if scales[1:] else single]
