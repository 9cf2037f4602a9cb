"""A module that is compiled in parts while it is still being written. LLVM needs no GIL, so the two overlap."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from strop.simd import llvm
from strop.simd.function import Function, Module

if TYPE_CHECKING:
    from strop.simd.target import Target

PART = 150_000  # characters of IR, which take LLVM about a tenth of a second
SWITCH = 1e-4  # seconds that LLVM's thread waits for the GIL, as it must after each of some 25 calls for a part
HEAD = re.compile(r"define (.*? @(\w+)\(.*) \{")


class SplitModule(Module):
    """It gives `emit` the text of each part. A part may call the functions of earlier ones."""

    private = "hidden"

    def __init__(self, target: Target, emit: Callable[[str], object], part: float) -> None:
        super().__init__(target)
        self.emit, self.part = emit, part
        self._declarations: dict[str, str] = {}  # of the functions in earlier parts

    def add(self, fn: Function, name: str, public: bool = False, convention: str = "") -> str:
        symbol = super().add(fn, name, public, convention)
        if sum(map(len, self.definitions)) >= self.part:
            self.flush()
        return symbol

    def flush(self) -> None:
        if not self.definitions:
            return
        text = str(self)
        used = dict.fromkeys(re.findall(r"@(\w+)", text))
        self.emit(text + "\n".join(self._declarations[symbol] for symbol in used if symbol in self._declarations))
        for head in filter(None, map(HEAD.match, self.definitions)):
            self._declarations[head[2]] = f"declare {head[1]}"
        self.definitions.clear()


@contextmanager
def compiling(target: Target, in_parts: bool) -> Iterator[tuple[SplitModule, list[bytes]]]:
    """A module to write and flush, and a list that has its objects after the block."""
    objects: list[bytes] = []
    if not in_parts:
        yield SplitModule(target, lambda text: objects.append(llvm.compile_object(text, target)), math.inf), objects
        return
    jobs: list[Future[bytes]] = []
    helper, interval = ThreadPoolExecutor(1), sys.getswitchinterval()
    sys.setswitchinterval(min(interval, SWITCH))
    try:
        yield (
            SplitModule(target, lambda text: jobs.append(helper.submit(llvm.compile_object, text, target)), PART),
            objects,
        )
        objects += [job.result() for job in jobs]
    finally:
        sys.setswitchinterval(interval)
        helper.shutdown(cancel_futures=True)
