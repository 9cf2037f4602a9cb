"""What the process asks of its operating system. Each system has a module with the same functions."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

if sys.platform == "win32":
    from strop.system import windows as _base
    from strop.system import windows as _own
elif sys.platform == "darwin":
    from strop.system import macos as _own
    from strop.system import posix as _base
else:
    from strop.system import linux as _own
    from strop.system import posix as _base

T = TypeVar("T")

usable_cores, cache_sizes, arm_features = _own.usable_cores, _own.cache_sizes, _own.arm_features
boot_id, watch_writes = _own.boot_id, _own.watch_writes
CodePages, forbid_access, yield_function = _base.CodePages, _base.forbid_access, _base.yield_function
user_tag, make_private_folder = _base.user_tag, _base.make_private_folder
is_private, is_trusted = _base.is_private, _base.is_trusted
# Bytes from which the allocator tends to take a new array's pages from the system, and to give them back.
FRESH_PAGES = 512 << 10 if sys.platform == "win32" else 8 << 20


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def trim_heap() -> None:
    """Give freed memory back to the system.

    glibc keeps freed memory that lies below any that is in use, unless it is asked.
    """
    if sys.platform == "linux" and hasattr(_base.libc, "malloc_trim"):
        _base.libc.malloc_trim(0)


def memory_file() -> int:
    """The descriptor of a new file that lies in memory. Only Linux has them, and not every Python there offers them."""
    if (descriptor := _base.libc.memfd_create(b"strop", 1)) < 0:  # 1: closed at `exec`
        raise OSError("cannot make a file in memory")
    return descriptor


def run_in_child(function: Callable[..., T], *arguments: Any) -> T:
    """Call a module's function in a child process that may crash; `ChildProcessError` then gives its exit status."""
    import multiprocessing

    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(theirs, function, arguments))
    child.start()
    theirs.close()
    with contextlib.suppress(EOFError):
        try:
            return ours.recv()
        finally:
            ours.close()
            child.join()
    raise ChildProcessError(child.exitcode)


def _answer(pipe: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    faulthandler.disable()  # the parent reports a fault
    pipe.send(function(*arguments))
