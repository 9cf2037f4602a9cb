"""Work that needs no GIL, such as LLVM's, done on other cores while Python goes on."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Self

from strop import system

MOST_HELPERS = 7  # Python cannot write IR fast enough for more
SWITCH = 1e-4  # seconds that a helper waits for the GIL, as it must after each of its calls of LLVM


class Jobs:
    """A block at whose end every job is done, or after an error dropped, and no helper is left.

    Helpers take the spare cores. The thread that adds the jobs does those that remain at the end.
    """

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._helpers: list[threading.Thread] = []
        self._errors: list[Exception] = []
        self._interval: float | None = None  # Python's own, if this block has shortened it

    def add(self, job: Callable[[], object], start: bool = True) -> None:
        """Without `start`, no helper is started for it: the block is about to end."""
        self._waiting.append(partial(contextvars.copy_context().run, job))
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if start and len(self._helpers) < min(system.usable_cores() - 1, MOST_HELPERS):
            if sys.getswitchinterval() > 2 * SWITCH:  # or another thread's block has, and will put it back
                self._interval = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH)
            helper = threading.Thread(target=self._work, name="strop-compiler")
            with contextlib.suppress(RuntimeError):  # at a limit on threads, or as Python shuts down
                helper.start()
                self._helpers.append(helper)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._work()
        finally:
            self._waiting.clear()
            for helper in self._helpers:
                helper.join()
            if self._interval:
                sys.setswitchinterval(self._interval)
        if self._errors and kind is None:
            raise self._errors[0]

    def _work(self) -> None:
        while not self._errors:
            try:
                job = self._waiting.popleft()
            except IndexError:
                return
            try:
                job()
            except Exception as error:
                self._errors.append(error)
