"""`strop compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import strop
from strop.cli import console
from strop.cli import options as o
from strop.tools.text import amount


def compile(
    path: o.ModelFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .o, .a, .so or .wasm file to write.")],
    target: o.Target = None,
    triple: Annotated[
        str | None,
        Option(metavar="NAME", help="Compile scalar code for this LLVM triple, such as thumbv7em-none-eabi."),
    ] = None,
    cpu: Annotated[str | None, Option(metavar="NAME", help="The triple's CPU, such as cortex-m4.")] = None,
    prefix: Annotated[
        str | None, Option(metavar="NAME", help="The start of symbols. Default: the file's name.")
    ] = None,
    rounding: o.Rounding = None,
    shapes: o.Shapes = None,
    as_json: o.Json = False,
) -> None:
    """Export a model as code that needs no runtime, with a C header or a JavaScript loader."""
    options = o.load_options(rounding=rounding, target=target, shapes=shapes)
    with console.working(f"Compiling {path.name}"):
        export = strop.compile(path, output, triple=triple, cpu=cpu, prefix=prefix, **options)
    contract = export.contract
    sizes = {"arena": contract.arena_bytes, "state": contract.state_bytes, "weight": contract.weight_bytes}
    if as_json:
        files = {"code": str(export.code), "header": str(export.header)}
        names = {"target": contract.target, "prefix": contract.prefix}
        console.say_json(files | names | {f"{name}_bytes": size for name, size in sizes.items()})
    else:
        console.say(f"Wrote {export.code} and {export.header} for {contract.target}")
        console.say_table([[f"{name} memory", amount(size, "B")] for name, size in sizes.items()], indent="  ")
