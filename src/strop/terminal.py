"""Text that is safe to print, and progress on stderr, which is shown only to a terminal and leaves no trace there."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
PATIENCE = 1.0  # seconds of work before a program that did not ask for progress shows it

_shown: list[object] = []  # displays on the screen; a second would garble the first


def printable(text: str) -> str:
    """Control characters as escapes, so that a name can neither steer a terminal nor break a report."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def working(what: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a command's progress while a block runs. It gets a function to call as each of `total` steps ends."""
    if _shown or not _is_terminal():
        yield lambda: None
        return
    with _display(what, total, time.monotonic(), redirect=True) as advance:
        yield advance


def track(what: str, steps: Iterable[T], total: int | None) -> Iterator[T]:
    with working(what, total) as advance:
        for step in steps:
            yield step
            advance()


@contextmanager
def when_slow(what: str) -> Iterator[None]:
    """Show progress if a block takes long. The program's own streams are left as they are."""
    if _shown or not _is_terminal():
        yield
        return
    start = time.monotonic()
    with ExitStack() as display:
        timer = threading.Timer(PATIENCE, lambda: display.enter_context(_display(what, None, start, redirect=False)))
        with suppress(RuntimeError):  # at a limit on threads, or as Python shuts down
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is `None`, some other writer, or closed
        return False


@contextmanager
def _display(what: str, total: int | None, start: float, redirect: bool) -> Iterator[Callable[[], None]]:
    from rich import progress as bars
    from rich.console import Console

    columns: list[Any] = [bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False)]
    columns.append(bars.TimeElapsedColumn())
    if total and total > 1:
        columns += [bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()]
    progress = bars.Progress(
        *columns,
        console=Console(stderr=True, soft_wrap=True, highlight=False, markup=False, emoji=False),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=redirect and sys.stdout.isatty(),
        redirect_stderr=redirect,
        get_time=time.monotonic,
    )
    task = progress.add_task(printable(what), total=total)
    progress.tasks[0].start_time = start
    _shown.append(progress)
    try:
        with progress:
            yield lambda: progress.advance(task)
    finally:
        _shown.remove(progress)
