"""`strop inspect`."""

from __future__ import annotations

from pathlib import Path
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
    *,
    options: o.LoadOptions,
    as_json: o.Json = False,
) -> None:
    """Show a model's inputs, outputs, operators, MACs and arena size."""
    from strop.cli.describe import describe_model

    with console.working(f"Compiling {path.name}"):
        facts = describe_model(path, graph, partitions, **options)
    if as_json:
        console.say_json(facts)
    else:
        _show(path, facts)


def _show(path: Path, facts: dict[str, Any]) -> None:
    console.say(f"{path}: {facts['format']}, {amount(facts['file_bytes'], 'B')}")
    for side in ("inputs", "outputs"):
        console.say(side.title())
        console.say_table(list(map(_tensor_row, facts[side])), indent="  ")
    if facts["labels"]:
        console.say(f"The file holds {facts['labels']} labels")
    for name, scaling in facts["normalization"].items():
        console.say(f"The file scales {name} by mean {list(scaling['mean'])} and std {list(scaling['std'])}")
    console.say("Operators")
    console.say_table([[count, op] for op, count in facts["operators"].items()], ">", indent="  ")
    if facts["macs"] is None:
        console.say("MACs and arena size depend on the inputs or the device; `strop profile` measures them")
    else:
        sizes = ", ".join(f"{name} as {shape}" for name, shape in facts["sized_for"].items())
        cost = f"{amount(facts['macs'], 'MAC')} a call, in an arena of {amount(facts['arena_bytes'], 'B')}"
        console.say(f"{cost}, with {sizes}" if sizes else cost)
    if not facts["native"]:
        console.say("Some of it runs outside generated code")
    for number, region in enumerate(facts.get("partitions", [])):
        console.say(f"Region {number} on {region['device']}: {region['inputs']} -> {region['outputs']}")
        console.say_table([[node["op"], node["reason"], node["name"]] for node in region["nodes"]], indent="  ")
    if "graph" in facts:
        console.say(*facts["graph"].split("\n"))


def _tensor_row(tensor: dict[str, Any]) -> list[str]:
    shape = "..." if tensor["shape"] is None else ", ".join(map(str, tensor["shape"]))
    scales, zeros = tensor.get("scale", []), tensor.get("zero_point", [])
    single = f"scale {scales[0]:.6g}, zero point {zeros[0]}" if len(scales) == 1 else ""
    return [tensor["name"], f"{tensor['dtype']}[{shape}]", f"{len(scales)} scales" if scales[1:] else single]
