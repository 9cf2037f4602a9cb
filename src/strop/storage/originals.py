"""A model's own files, as blobs. What happens to a file after the load must never change the model's results.

A small file is read into memory. A large one is copied: to the cache if its scope allows weights, else to memory. One
that is too large to keep twice, as a language model's is, is held open in place of that. It may then be deleted, or
replaced by a rename; if it is overwritten, a model that needs it again raises an error.

To hash a large file takes long, so the cache remembers its digest under a stamp that any write must change.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from strop import system
from strop.errors import ModelError
from strop.storage import blobs, cache
from strop.storage.memory import mapped

SAMPLES = 64


class HeldFile(blobs.Blob):
    """The bytes of a file that is mapped where it lies."""

    def __init__(self, digest: str | None, file: IO[bytes], status: os.stat_result) -> None:
        data = mapped(file, compile_only=True)
        super().__init__(digest or blobs.digest_of(data), data)
        self.path, self.descriptor, self._status = file.name, os.dup(file.fileno()), status
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def check(self) -> None:
        status = os.fstat(self.descriptor)
        if _identity(status) == _identity(self._status):
            return
        with open(self.descriptor, "rb", closefd=False) as file:
            # Deleting or renaming it moves its times too.
            if blobs.hashed(blobs.chunks(file, status.st_size), len) != self.digest:
                raise ModelError(f"{self.path} has been overwritten since it was loaded; load it again")
        self._status = status


def is_large(status: os.stat_result) -> bool:
    return status.st_size >= blobs.MAPPED and stat.S_ISREG(status.st_mode)


def read(path: Path, copied: bool = True) -> blobs.Blob:
    with open(path, "rb") as file:
        if not is_large(status := os.fstat(file.fileno())):
            return blobs.from_bytes(file.read())

        def fill(write: Callable[[Any], object]) -> str:
            return blobs.hashed(blobs.chunks(file, status.st_size), write)

        known = cache.find(stamp := _stamp(file, status))
        remember = not known and cache.scope().weights and _has_settled(status) and system.watch_writes(file.fileno())
        blob = _copy(known, fill, status.st_size) if copied else HeldFile(known, file, status)
        if remember and _identity(os.fstat(file.fileno())) == _identity(status):
            cache.store(stamp, blob.digest, quiet=True)
        return blob


@contextlib.contextmanager
def path_of(blob: blobs.Blob) -> Iterator[str]:
    """A path with the blob's bytes, for a library that reads only paths. Only on Linux is it sure to touch no disk."""
    if isinstance(blob, HeldFile):
        yield f"/proc/self/fd/{blob.descriptor}" if sys.platform == "linux" else blob.path
    elif sys.platform == "linux":
        with open(system.memory_file(), "wb") as file:
            file.write(blob.data.data)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        import tempfile

        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (path := Path(folder, "data")).write_bytes(blob.data.data)
            yield str(path)


def _copy(digest: str | None, fill: blobs.Fill, size: int) -> blobs.Blob:
    """The cache's copy, or a new one. A file is hashed before it is copied only if the cache may have it."""
    if digest or blobs.has_one_of(size):
        with contextlib.suppress(OSError):
            return blobs.find(digest or fill(len), size, compile_only=True)
    return blobs.make(fill, size, compile_only=True)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stamp(file: IO[bytes], status: os.stat_result) -> tuple[Any, ...]:
    """The key under which a file's digest is remembered.

    It has samples, since two images of a read-only file system may give two files one number and the same times.
    """
    checksum = 0
    for start in range(0, status.st_size, status.st_size // SAMPLES):
        file.seek(start)
        checksum = zlib.crc32(file.read(4096), checksum)
    return "digest", *_identity(status), checksum


def _has_settled(status: os.stat_result) -> bool:
    """Whether the file system's clock has ticked since the last change, so that a later one must show."""
    tick = 2.0 if status.st_ctime_ns % 10**9 == 0 else 0.05
    return time.time() - status.st_ctime > tick
