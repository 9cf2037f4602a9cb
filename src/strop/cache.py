"""The code cache on disk. It is disposable: an entry that is missing, damaged or not private is simply made again.

An entry is a header, a pickle, and the pickle's arrays, each aligned so that it can be used where it is read.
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
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from strop import limits, system
from strop.files import whole_file
from strop.memory import ALIGNMENT, aligned_bytes

T = TypeVar("T")
HEADER = struct.Struct("<II")  # checksum of the key and all that follows; number of parts
ABANDONED = 3600  # seconds after which a temporary file has lost its writer


def cached(key: Any, make: Callable[[], T], keep: Callable[[T], bool] = lambda _: True) -> T:
    """The entry for `key`, whose `repr` must be unique to it; else `make()`, which is stored if `keep` agrees."""
    folder = _folder()
    if folder is None:
        return make()
    path = folder / hashlib.sha256(repr((_code_version(), key)).encode(errors="backslashreplace")).hexdigest()
    with contextlib.suppress(OSError, ValueError, struct.error):
        return _read(path)
    value = make()
    if keep(value):
        with contextlib.suppress(OSError):
            _write(path, value)
            _trim(folder)
    return value


def _folder() -> Path | None:
    if not (root := os.environ.get("STROP_CACHE_DIR")):
        import platformdirs

        root = platformdirs.user_cache_dir("strop")
    folder = Path(root) / f"code-{system.user_tag()}"
    try:
        system.make_private_folder(folder)
        return folder if folder.is_dir() and system.is_private(folder) else None
    except OSError:
        return None


@functools.cache
def _code_version() -> str:
    import llvmlite

    digest = hashlib.sha256(f"{sys.version} {np.__version__} {llvmlite.__version__}".encode())
    for folder, _, names in sorted(os.walk(os.path.dirname(__file__))):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


def _read(path: Path) -> Any:
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if not system.is_private(file.fileno()):
            raise ValueError("another user could have written it")
        data, done = aligned_bytes(status.st_size), 0
        while count := file.readinto(data[done:].data):
            done += count
    checksum, count = HEADER.unpack_from(data.data)
    if zlib.crc32(data[4:].data, zlib.crc32(path.name.encode())) != checksum:
        raise ValueError("damaged")
    position, parts = HEADER.size + 8 * count, []
    for size in struct.unpack_from(f"<{count}Q", data.data, HEADER.size):
        position += -position % ALIGNMENT
        parts.append(data[position : position + size].data)
        position += size
    with contextlib.suppress(OSError):
        os.utime(path)
    return pickle.loads(parts[0], buffers=parts[1:])


def _write(path: Path, value: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    parts = [pickle.dumps(value, 5, buffer_callback=buffers.append), *[buffer.raw() for buffer in buffers]]
    pieces: list[Any] = [HEADER.pack(0, len(parts))[4:], struct.pack(f"<{len(parts)}Q", *map(len, parts))]
    position = HEADER.size + 8 * len(parts)
    for part in parts:
        pieces += [bytes(-position % ALIGNMENT), part]
        position += -position % ALIGNMENT + len(part)
    if position > limits.max_cache_bytes:
        return
    checksum = functools.reduce(lambda total, piece: zlib.crc32(piece, total), pieces, zlib.crc32(path.name.encode()))
    with whole_file(path, 0o600) as file:
        file.writelines([struct.pack("<I", checksum), *pieces])


def _trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, down to the limits."""
    entries = sorted(((entry.stat(), entry) for entry in os.scandir(folder)), key=lambda pair: -pair[0].st_mtime_ns)
    total = 0
    for count, (status, entry) in enumerate(entries):
        total += status.st_size
        over = total > limits.max_cache_bytes or count >= limits.max_cache_entries
        if time.time() - status.st_mtime > ABANDONED if entry.name.endswith(".tmp") else over:
            os.unlink(entry.path)
