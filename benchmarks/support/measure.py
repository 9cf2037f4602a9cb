"""What the benchmark scripts share."""

from __future__ import annotations

import argparse
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from strop.simd.targets import find_target
from strop.tools.bench.timing import race

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument(
        "--quick", action="store_true", help="only check that the script runs; its figures mean nothing"
    )
    return parser.parse_args()


def selected(args: argparse.Namespace, cases: dict[str, Any]) -> dict[str, Any]:
    return {name: case for name, case in cases.items() if not args.names or any(part in name for part in args.names)}


def timed(args: argparse.Namespace, contestants: dict[str, Callable[[], object]], seconds: float = 0.5) -> list[float]:
    """Seconds a call, in the contestants' order."""
    return list((race(contestants, 0, 1) if args.quick else race(contestants, seconds, 5)).values())


def stopwatch(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory(peak: bool = False) -> int:
    """This process's resident bytes, now or at their highest."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[0])


def cpu_name() -> str:
    """With the best of strop's targets that it has, since a virtual machine's name for it may say little."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else platform.machine()} ({find_target('host').name})"


def markdown_row(cells: Iterable[Any]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def markdown(heads: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)], *rows]
    return "\n".join(map(markdown_row, lines))
