"""Bytes that never change, known by a digest: a model's file as it was loaded, or packed weights.

Large ones are files in the cache. They are mapped, so processes share their pages and unread ones cost nothing. A file
ends in a checksum, which is tested only if the time that was sealed on it has changed.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from strop.files import whole_file
from strop.storage import cache
from strop.storage.memory import aligned_bytes, mapped

MAPPED = 8 << 20  # bytes from which a blob is a file; each mapping takes a descriptor
CHUNK = 1 << 20
SEAL = 10**18  # the time of last change, in nanoseconds, of a file that was written whole
TRAILER = 4
SAMPLES = 64

# Gives all the bytes to its argument, piece by piece, and returns their digest. It may be called again.
Fill = Callable[[Callable[[Any], object]], str]


@dataclass(eq=False)
class Blob:
    digest: str
    data: np.ndarray  # of bytes, aligned and read-only

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (self.data.tobytes(),)


def from_bytes(data: bytes | bytearray | memoryview) -> Blob:
    view = memoryview(data if memoryview(data).c_contiguous else bytes(data)).cast("B")
    return _copied(hashlib.sha256(view).hexdigest(), partial(_copy, [view]), len(view))


def from_file(path: Path) -> Blob:
    """A copy of the file, so that nothing which is done to it later matters."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < MAPPED or not stat.S_ISREG(status.st_mode):
            return from_bytes(file.read())

        def fill(write: Callable[[Any], object]) -> str:
            return _copy(_chunks(file, status.st_size), write)

        settled, known = _has_settled(status), cache.find(stamp := _stamp(file, status))
        if known or _has_one_of(status.st_size):
            blob = _copied(known or fill(len), fill, status.st_size)
        else:
            blob = make(fill, status.st_size, passing=True)
        if settled and not known:
            cache.store(stamp, blob.digest)
        return blob


def make(fill: Fill, most: int, passing: bool = False) -> Blob:
    """A blob of at `most` so many bytes: in the cache, else in a nameless file, else in memory."""
    if most >= MAPPED:
        with contextlib.suppress(OSError):
            return _open(*_write(fill, most), passing)
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            digest = _fill_file(fill, file)
            return Blob(digest, mapped(file, passing)[:-TRAILER])
    return in_memory(fill, most)


def in_memory(fill: Fill, most: int) -> Blob:
    data, size = aligned_bytes(most), 0

    def write(piece: Any) -> None:
        nonlocal size
        data[size : size + len(piece)] = np.frombuffer(piece, np.uint8)
        size += len(piece)

    digest = fill(write)
    data.flags.writeable = False
    return Blob(digest, data[:size])


def find(digest: str, size: int, passing: bool = False) -> Blob:
    """Raises `OSError` unless the cache has it whole."""
    for folder in cache.readable_folders():
        with contextlib.suppress(OSError, ValueError):
            return _open(folder / f"{digest}.blob", size, passing)
    raise FileNotFoundError(digest)


def keep(blob: Blob) -> None:
    """Have `find` give it, although the cache may have lost it since it was made."""

    def fill(write: Callable[[Any], object]) -> str:
        write(blob.data.data)
        return blob.digest

    try:
        find(blob.digest, blob.data.size)
    except OSError:
        _write(fill, blob.data.size)


def _copied(digest: str, fill: Fill, size: int) -> Blob:
    if size >= MAPPED:
        with contextlib.suppress(OSError):
            return find(digest, size, passing=True)
    return make(fill, size, passing=True)


def _has_one_of(size: int) -> bool:
    """If not, a file need not be hashed before it is copied."""
    try:
        paths = [path for folder in cache.readable_folders() for path in folder.glob("*.blob")]
        return any(path.stat().st_size == size + TRAILER for path in paths)
    except OSError:
        return True


def _copy(pieces: Iterable[Any], write: Callable[[Any], object]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
        write(piece)
    return digest.hexdigest()


def _chunks(file: IO[bytes], size: int) -> Iterator[bytes]:
    file.seek(0)
    return (file.read(min(CHUNK, size - start)) for start in range(0, size, CHUNK))


def _stamp(file: IO[bytes], status: os.stat_result) -> tuple[Any, ...]:
    """With samples, since two images of a read-only file system may give two files one number and the same times."""
    checksum = 0
    for start in range(0, status.st_size, status.st_size // SAMPLES):
        file.seek(start)
        checksum = zlib.crc32(file.read(4096), checksum)
    return "digest", status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, checksum


def _has_settled(status: os.stat_result) -> bool:
    """Whether any later change must alter the stamp. Windows has no time of change that cannot be set."""
    tick = 2.0 if status.st_ctime_ns % 10**9 == 0 else 0.05
    return os.name == "posix" and time.time() - status.st_ctime > tick


def _fill_file(fill: Fill, file: IO[bytes]) -> str:
    checksum = 0

    def write(piece: Any) -> None:
        nonlocal checksum
        checksum = zlib.crc32(piece, checksum)
        file.write(piece)

    digest = fill(write)
    file.write(zlib.crc32(digest.encode(), checksum).to_bytes(TRAILER))
    file.flush()
    return digest


def _write(fill: Fill, most: int) -> tuple[Path, int]:
    """Where it lies, and its size."""
    cache.check_room(most)
    folder = cache.writable_folder()
    temporary = folder / f".{os.urandom(8).hex()}.tmp"  # the name is known only at the end
    with whole_file(temporary, cache.file_mode()) as file:
        path, size = folder / f"{_fill_file(fill, file)}.blob", file.tell() - TRAILER
        os.fsync(file.fileno())
    try:
        _open(path, size, passing=False)  # other processes may be using an equal one, whose pages are better shared
    except (OSError, ValueError):
        _seal(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    cache.trim(folder)
    return path, size


def _open(path: Path, size: int, passing: bool) -> Blob:
    with cache.trusted_file(path) as file:
        status = os.fstat(file.fileno())
        if status.st_size != size + TRAILER:  # a copy that was cut short may still have the seal
            raise OSError("damaged")
        if status.st_mtime_ns != SEAL:
            checksum = 0
            for piece in _chunks(file, size):
                checksum = zlib.crc32(piece, checksum)
            if file.read() != zlib.crc32(path.stem.encode(), checksum).to_bytes(TRAILER):
                raise OSError("damaged")
        data = mapped(file, passing)[:-TRAILER]
    with contextlib.suppress(OSError):
        _seal(path)
    return Blob(path.stem, data)


def _seal(path: Path) -> None:
    os.utime(path, ns=(time.time_ns(), SEAL))
