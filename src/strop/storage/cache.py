"""The code cache on disk. It is disposable: an entry that is missing, damaged or not private is simply made again.

An entry is a header, a pickle, and the pickle's arrays. Entries lie in a folder of the user's own, or in the one that
`strop warm` fills, which others may read and which is never trimmed. Large data lies beside them, in `blobs`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import struct
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from strop import limits, system
from strop.files import whole_file
from strop.storage.memory import aligned_bytes

T = TypeVar("T")
HEADER = struct.Struct("<II")  # checksum of the key and all that follows; number of parts
ABANDONED = 3600  # seconds after which a temporary file has lost its writer
MISSES = (OSError, ValueError, struct.error)

_warming: ContextVar[bool] = ContextVar("warming", default=False)


def cached(key: Any, make: Callable[[], T], keep: Callable[[T], bool] = lambda _: True) -> T:
    """The entry for `key`, whose `repr` must be unique to it; else `make()`, which is stored if `keep` agrees."""
    if (value := find(key)) is None and keep(value := make()):
        store(key, value)
    return value


def find(key: Any) -> Any:
    """The entry for `key`, or `None`."""
    name = _name(key)
    for folder in readable_folders():
        with contextlib.suppress(*MISSES):
            return _read(folder / name)
    return None


def store(key: Any, value: Any) -> None:
    """A cache that cannot be written is an error only while warming."""
    with contextlib.suppress(*() if _warming.get() else [OSError]):
        folder = writable_folder()
        _write(folder / _name(key), value)
        trim(folder)


@contextlib.contextmanager
def warming() -> Iterator[Path]:
    """In this block the cache is the folder that it gives, whose entries serve every user."""
    token = _warming.set(True)
    try:
        yield writable_folder()
    finally:
        _warming.reset(token)


def root() -> Path:
    if not (path := os.environ.get("STROP_CACHE_DIR")):
        import platformdirs

        path = platformdirs.user_cache_dir("strop")
    return Path(path)


def readable_folders() -> list[Path]:
    names = ["warm"] if _warming.get() else [f"code-{system.user_tag()}", "warm"]
    return [folder for name in names if _is_safe(folder := root() / name)]


def writable_folder() -> Path:
    """Raises `OSError` if there is none."""
    folder = root() / ("warm" if _warming.get() else f"code-{system.user_tag()}")
    system.make_private_folder(folder, readable=_warming.get())
    if not _is_safe(folder):
        raise PermissionError(f"{folder} is a link, or another user could have written to it")
    return folder


def file_mode() -> int:
    return 0o644 if _warming.get() else 0o600


@contextlib.contextmanager
def trusted_file(path: Path) -> Iterator[BinaryIO]:
    with open(path, "rb") as file:
        if not system.is_trusted(file.fileno()):
            raise PermissionError("another user could have written it")
        yield file


def trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, down to the limits."""
    if _warming.get():
        return
    entries = [(entry.stat(), entry) for entry in os.scandir(folder)]
    entries.sort(key=lambda pair: -max(pair[0].st_atime_ns, pair[0].st_mtime_ns))
    total = 0
    for count, (status, entry) in enumerate(entries):
        total += status.st_size
        over = total > limits.max_cache_bytes or count >= limits.max_cache_entries
        if time.time() - status.st_mtime > ABANDONED if entry.name.endswith(".tmp") else over:
            with contextlib.suppress(OSError):  # Windows keeps what another process has open
                os.unlink(entry.path)


def check_room(size: int) -> None:
    if size > limits.max_cache_bytes and not _warming.get():
        raise OSError("it is larger than the whole cache")


def _is_safe(folder: Path) -> bool:
    try:
        return folder.is_dir() and (system.is_trusted if folder.name == "warm" else system.is_private)(folder)
    except OSError:
        return False


def _name(key: Any) -> str:
    return hashlib.sha256(repr((_code_version(), key)).encode(errors="backslashreplace")).hexdigest()


@functools.cache
def _code_version() -> str:
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    for folder, _, names in sorted(os.walk(os.path.dirname(os.path.dirname(__file__)))):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


def _read(path: Path) -> Any:
    with trusted_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        checksum, count = HEADER.unpack(header := file.read(HEADER.size))
        sizes = struct.unpack(f"<{count}Q", table := file.read(min(8 * count, size)))
        if HEADER.size + len(table) + sum(sizes) != size:
            raise ValueError("damaged")
        parts = [aligned_bytes(each).data for each in sizes]
        for part in parts:
            file.readinto(part)  # type: ignore[attr-defined]
    if not parts or _checksum(path, [header[4:], table, *parts]) != checksum:
        raise ValueError("damaged")
    with contextlib.suppress(OSError):
        os.utime(path)
    return pickle.loads(parts[0], buffers=parts[1:])


def _write(path: Path, value: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    parts = [pickle.dumps(value, 5, buffer_callback=buffers.append), *[buffer.raw() for buffer in buffers]]
    pieces: list[Any] = [HEADER.pack(0, len(parts))[4:], struct.pack(f"<{len(parts)}Q", *map(len, parts)), *parts]
    check_room(sum(map(len, pieces)))
    with whole_file(path, file_mode()) as file:
        file.writelines([struct.pack("<I", _checksum(path, pieces)), *pieces])


def _checksum(path: Path, pieces: list[Any]) -> int:
    return functools.reduce(lambda total, piece: zlib.crc32(piece, total), pieces, zlib.crc32(path.name.encode()))
