"""`strop opt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from strop.cli import console
from strop.cli import options as o
from strop.errors import InputError


def opt(
    path: Annotated[Path | None, Argument(metavar="MODEL", help="A TFLite, Circle, ONNX or TOSA file.")] = None,
    more: Annotated[list[str] | None, Argument(metavar="NAME", help="More passes, after one --pass.")] = None,
    output: Annotated[
        Path | None,
        o.destination("--output", "-o", help="A .tflite, .circle, .tosa or .mlir file. Default: print."),
    ] = None,
    names: Annotated[list[str] | None, Option("--pass", metavar="NAME...", help="Passes to run, in order.")] = None,
    list_passes: Annotated[bool, Option("--list", help="List the passes.")] = False,
    print_each: Annotated[bool, Option("--print-after-each", help="Print the graph after each pass.")] = False,
    rounding: Annotated[
        str, Option(metavar="fast|reference|micro", help="Integer rounding, where layers are decomposed.")
    ] = "reference",
    shapes: o.Shapes = None,
    as_json: o.Json = False,
) -> None:
    """Run passes on a model, and write it as TFLite, Circle or TOSA."""
    from strop.cli.rewriting import Rewriter, summaries

    if list_passes:
        console.say_json(summaries()) if as_json else console.say_table(list(summaries().items()))
        return
    if path is None:
        raise InputError("give a model, or --list")
    if more and len(names or ()) != 1:
        raise InputError(f"unexpected argument {more[0]!r}; passes follow one --pass, or have one each")
    passes = [name for group in (*(names or ()), *(more or ())) for name in group.split(",")]
    with console.working(f"Rewriting {path.name}"):
        rewriter, steps = Rewriter(path, passes, **o.load_options(rounding=rounding, shapes=shapes)), []
        for name in rewriter.run():
            text = {"graph": str(rewriter)} if print_each else {}
            steps.append({"pass": name, "nodes": len(rewriter.graph.nodes)} | text)
            if text and not as_json:
                console.say(f"// after {name}", *text["graph"].splitlines())
        if output:
            rewriter.save(output)
    if as_json:
        console.say_json({"passes": steps} | ({"output": str(output)} if output else {"graph": str(rewriter)}))
    elif not (output or (print_each and steps)):
        console.say(*str(rewriter).splitlines())
