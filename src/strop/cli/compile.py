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
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="An object, a library or a .wasm file to write.")
    ],
    target: o.Target = None,
    triple: Annotated[
        str | None,
        Option(metavar="NAME", help="The system, as an LLVM triple such as aarch64-linux-android."),
    ] = None,
    cpu: Annotated[str | None, Option(metavar="NAME", help="The triple's CPU, such as cortex-m4+nofp.")] = None,
    prefix: Annotated[
        str | None, Option(metavar="NAME", help="The start of symbols. Default: the file's name.")
    ] = None,
    rounding: o.Rounding = None,
    precision: o.Precision = None,
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="NAME=1,tokens", help="An input's shape. A name leaves that dimension open."),
    ] = None,
    threads: Annotated[int, Option(min=1, metavar="N", help="The most threads that may share a run.")] = 1,
    as_json: o.Json = False,
) -> None:
    """Export a model as code that needs no runtime.

    A C header or a JavaScript loader is written beside it.
    """
    options = o.load_options(rounding=rounding, precision=precision, target=target, threads=threads)
    options["shapes"] = dict(map(_shape, shapes or ()))
    with console.working(f"Compiling {path.name}"):
        export = strop.compile(path, output, triple=triple, cpu=cpu, prefix=prefix, **options)
    contract = export.contract
    sizes = {"arena": contract.arena_bytes, "state": contract.state_bytes, "weight": contract.weight_bytes}
    if as_json:
        files: dict[str, object] = {"code": str(export.code), "header": str(export.header)}
        files |= {"others": list(map(str, export.others)), "sizes": list(contract.sizes)}
        names = {"target": contract.target, "prefix": contract.prefix}
        console.say_json(files | names | {f"{name}_bytes": size for name, size in sizes.items()})
    else:
        *first, last = map(str, (export.code, export.header, *export.others))
        console.say(f"Wrote {', '.join(first)} and {last} for {contract.target}")
        varies = f"depends on {', '.join(contract.sizes)}"
        rows = [[f"{name} memory", varies if size is None else amount(size, "B")] for name, size in sizes.items()]
        console.say_table(rows, indent="  ")


def _shape(text: str) -> tuple[str, list[int] | list[int | str]]:
    """Parse `--shape` as other commands do, but let a size between commas be a name."""
    name, _, listed = text.rpartition("=")
    dims = [dim.strip() for dim in listed.strip("[]() ").split(",")]
    if not name or not any(dim.isidentifier() for dim in dims):
        return o.parse_shape(text)
    return name, [int(dim) if dim.isdecimal() and len(dim) < 20 else dim for dim in dims]
