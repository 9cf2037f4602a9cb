"""`strop kernels`."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from strop.cli import console
from strop.cli import options as o
from strop.errors import InputError
from strop.tools.text import amount, duration

if TYPE_CHECKING:
    from strop.tools.microkernels import Microkernel

Action = StrEnum("Action", "list test bench show")


def kernels(
    action: Annotated[Action, Argument(metavar="ACTION", help="show prints the assembly.")],
    names: Annotated[
        list[str] | None,
        Argument(metavar="NAME", help="Kernels (f32-rmax-avx-u32-acc4), families (f32-rmax) or YAML files."),
    ] = None,
    length: Annotated[int, Option(min=1, max=1 << 26, metavar="N", help="For bench: elements in an array.")] = 4096,
    seconds: Annotated[float, Option(min=0, max=3600, metavar="S", help="For bench: how long to time each.")] = 0.1,
    as_json: o.Json = False,
) -> None:
    """List, test, time or print elementwise and reduction kernels."""
    from strop.tools.microkernels import find_kernels
    from strop.tools.microkernels.families import FAMILIES

    found = find_kernels(*names or ())
    if not found and action != "list":
        raise InputError(f"name the kernels to {action}; `strop kernels list` prints the families")
    if not found:
        _report([{"family": f"f32-{name}", "computes": each.summary} for name, each in FAMILIES.items()], as_json)
    elif action == "list":
        _report([_parameters(kernel) for kernel in found], as_json)
    elif action == "test":
        _test(found, as_json)
    elif action == "bench":
        _bench(found, length, seconds, as_json)
    else:
        _show(found, as_json)


def _report(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        console.say_json(rows)
    else:
        console.say_table([list(rows[0]), *[[cell or "-" for cell in row.values()] for row in rows]])


def _parameters(kernel: Microkernel) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "target": kernel.target.name,
        "unroll": kernel.unroll,
        "accumulators": kernel.loops.accumulators if kernel.family.reduction else None,
        "strategy": kernel.loops.strategy or None,
    }


def _show(found: list[Microkernel], as_json: bool) -> None:
    rows = [{"name": each.name, "assembly": each.assembly} for each in console.track("Compiling", found, len(found))]
    if as_json:
        console.say_json(rows)
        return
    for row in rows:
        console.say(f"# {row['name']}", *row["assembly"].expandtabs().splitlines(), "")


def _test(found: list[Microkernel], as_json: bool) -> None:
    from strop.tools.microkernels.sweep import check_kernel

    outcomes = [check_kernel(kernel) for kernel in console.track("Testing", found, len(found))]
    _report([asdict(outcome) for outcome in outcomes], as_json)
    counts = Counter(outcome.status for outcome in outcomes)
    if not as_json:
        console.say(", ".join(f"{count} {status}" for status, count in counts.items()))
    if counts["failed"]:
        raise Exit(1)


def _bench(found: list[Microkernel], length: int, seconds: float, as_json: bool) -> None:
    from strop.tools.microkernels.sweep import time_kernels

    with console.working("Timing"):
        times = time_kernels(found, length, seconds)
    if as_json:
        console.say_json([{"name": each.name, "length": length, "seconds": times.get(each.name)} for each in found])
        return
    rows = [
        [name, duration(times[name]), amount(length / times[name], "elements/s")]
        for name in sorted(times, key=times.__getitem__)
    ]
    rows += [
        [each.name, "-", f"not timed: this CPU lacks {each.target.name}"] for each in found if each.name not in times
    ]
    console.say_table(rows, "<>")
