"""What Linux and macOS share: private files, and the protection of pages."""

from __future__ import annotations

import ctypes
import mmap
import os
import stat
import sys
from pathlib import Path
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)


def user_tag() -> str:
    return str(os.geteuid())


def make_private_folder(path: Path, readable: bool = False) -> None:
    """Make a folder that others cannot write to, and cannot read unless it is `readable`."""
    path.mkdir(0o755 if readable else 0o700, parents=True, exist_ok=True)


def is_private(file: Path | int) -> bool:
    """Whether this user alone can have written the folder or the open file. A link is not followed."""
    return _only_writer(file) == os.geteuid()


def is_trusted(file: Path | int) -> bool:
    """Like `is_private`, but the writer may also be root."""
    return _only_writer(file) in (os.geteuid(), 0)


def _only_writer(file: Path | int) -> int | None:
    status = os.fstat(file) if isinstance(file, int) else os.lstat(file)
    return None if status.st_mode & 0o022 or stat.S_ISLNK(status.st_mode) else status.st_uid


class CodePages:
    """Memory that is written once and can then only be read and run. It is freed with this object."""

    def __init__(self, code: bytes) -> None:
        self._pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        self._pages.write(code)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        _protect(self.address, len(code), mmap.PROT_READ | mmap.PROT_EXEC)
        if sys.platform == "darwin":  # Linux does this itself for a new page
            libc.sys_icache_invalidate(ctypes.c_void_p(self.address), ctypes.c_size_t(len(code)))


def forbid_access(address: int, size: int) -> None:
    """Make these pages fault when they are touched."""
    _protect(address, size, 0)


def _protect(address: int, size: int, access: int) -> None:
    if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def yield_function() -> Any:
    """The C function that offers the calling thread's core to another thread."""
    return libc.sched_yield
