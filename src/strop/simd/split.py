"""A module that is compiled in parts, on several cores, while it is still being written.

A function is named by a digest of its text, and so of the functions that it calls. A kernel, which calls none, is
compiled only if the cache has no object with that name in it. The other functions are looked up a whole part at a
time, since an object with strangers among them could call what is not there.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from strop.simd import llvm
from strop.simd.code_cache import CodeCache
from strop.simd.function import Function, Module
from strop.simd.jobs import Jobs

if TYPE_CHECKING:
    from strop.simd.target import Target

PART = 60_000  # characters of IR, which take LLVM about 40 ms; starting on a part takes it 2
SMALL = 8_000  # characters that are not worth a part of their own
CALLEE = re.compile(r"@(?!llvm\.)(\w+)")


@dataclass
class _Part:
    definitions: dict[str, str] = field(default_factory=dict)  # by symbol
    callees: set[str] = field(default_factory=set)
    size: int = 0


class SplitModule(Module):
    """Write it, `flush` it, and take its `objects` once the jobs are done."""

    def __init__(self, target: Target, jobs: Jobs) -> None:
        super().__init__(target)
        self._jobs, self._cache = jobs, CodeCache(target, self.attributes())
        self._parts: dict[tuple[bool, bool], _Part] = defaultdict(_Part)  # by whether they are quick, and of kernels
        self._found: dict[bytes, None] = {}
        self._compiled: dict[tuple[str, ...], bytes] = {}

    def add(self, fn: Function, name: str, public: bool = False, convention: str = "") -> str:
        text = fn.finish()
        digest = _digest(f"{fn.quick} {convention} {fn.returns} {text}")
        symbol = name if public else self._names.get(digest, f"{name}_{digest}")
        if not public and digest in self._names:
            return symbol
        self._names[digest], callees = symbol, CALLEE.findall(text)
        is_kernel = not (public or callees)
        if is_kernel and (code := self._cache.find(symbol)):
            self._found[code] = None
            return symbol
        # Weak, since objects from the cache may have a kernel twice between them.
        linkage, part = "" if public else "weak hidden", self._parts[fn.quick, is_kernel]
        part.definitions[symbol] = f"define {linkage} {convention} {fn.returns} @{symbol}{text}"
        part.callees.update(callees)
        part.size += len(text)
        if part.size >= (4 * PART if fn.quick else PART):
            self._start(fn.quick, is_kernel)
        return symbol

    def flush(self) -> None:
        """Start on all that is left. A few small kernels join the functions that call them."""
        if (False, False) in self._parts and self._parts[False, True].size < SMALL:
            self._parts[False, False].definitions |= self._parts.pop((False, True)).definitions
        for quick, of_kernels in sorted(self._parts):
            self._start(quick, of_kernels)

    def objects(self) -> list[bytes]:
        """All of the module's code, of which the new objects go to the cache."""
        if self._compiled:
            self._cache.store(self._compiled)
        return [*self._found, *self._compiled.values()]

    def _start(self, quick: bool, of_kernels: bool) -> None:
        part = self._parts.pop((quick, of_kernels))
        # A call spells out its own types, so any declaration will do.
        declarations = [f"declare hidden void @{name}()" for name in sorted(part.callees - part.definitions.keys())]
        text = "\n".join([*part.definitions.values(), *declarations, self.attributes()])
        names = tuple(part.definitions) if of_kernels else (_digest(f"{quick} {text}"),)
        if not of_kernels and (code := self._cache.find(names[0])):
            self._found[code] = None
            return
        self._compiled[names] = b""  # so that the order of the objects is the same every time
        self._jobs.add(partial(self._compile, names, text, quick), start=part.size >= SMALL)

    def _compile(self, names: tuple[str, ...], text: str, quick: bool) -> None:
        self._compiled[names] = llvm.compile_object(text, self.target, quick)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
