"""The cache on disk. It is disposable: an entry that is missing, damaged or not private is simply made again.

An entry is a header, a pickle, and the pickle's arrays. Entries lie in a folder of the user's own, or in the one that
`strop warm` fills, which others may read and which is never trimmed. Large data lies beside them, in `blobs`, and
`catalog` knows which files belong to which model. A `Scope` says what the work in hand may put there.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from strop import limits, system
from strop.files import whole_file
from strop.storage import catalog
from strop.storage.memory import aligned_bytes

T = TypeVar("T")
HEADER = struct.Struct("<II")  # checksum of the key and all that follows; number of parts
MISSES = (OSError, ValueError, struct.error)
SMALL = 1 << 20  # bytes that are written without asking the disk for its room


@dataclass(frozen=True)
class Scope:
    """What may reach the disk while one model is loaded or compiled. By default that is code, and no weights."""

    enabled: bool = True  # if not, the cache is neither read nor written
    weights: bool = False
    model: str = ""  # a digest of the model's weights, once they are known
    mingles: bool = False  # whether its entries may name weights that lie beside another such model's


_scope: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039
_untrimmed: ContextVar[set[Path] | None] = ContextVar("untrimmed", default=None)
_warming: ContextVar[bool] = ContextVar("warming", default=False)
_warned: set[Path] = set()


def scope() -> Scope:
    current = _scope.get()
    if not current.enabled or is_switched_off():
        return Scope(enabled=False, model=current.model)
    return replace(current, mingles=False) if _warming.get() else current


def is_switched_off() -> bool:
    return os.environ.get("STROP_NO_CACHE", "") not in ("", "0")


@contextlib.contextmanager
def within(inner: Scope) -> Iterator[None]:
    """A block with this scope. The cache is trimmed once, at its end."""
    folders: set[Path] = set()
    tokens = _scope.set(replace(inner, enabled=inner.enabled and _scope.get().enabled)), _untrimmed.set(folders)
    try:
        yield
    finally:
        _scope.reset(tokens[0])
        _untrimmed.reset(tokens[1])
        for folder in folders:
            trim(folder)


def cached(key: Any, make: Callable[[], T]) -> T:
    """The entry for `key`, whose `repr` must be unique to it; else `make()`, which is stored."""
    if (value := find(key)) is None:
        store(key, value := make())
    return value


def find(key: Any, model: str = "") -> Any:
    """The entry for `key`, or `None`. One that was stored for a `model` is listed and cleared with that."""
    for folder in readable_folders():
        with contextlib.suppress(*MISSES):
            return _read(folder / _name(key, model))
    return None


def store(key: Any, value: Any, model: str = "", quiet: bool = False) -> None:
    """Store an entry, if the scope allows it.

    A cache that cannot be written is an error while warming. Otherwise it earns one warning, unless `quiet`.
    """
    if not scope().enabled:
        return
    try:
        folder = writable_folder()
        _write(folder / _name(key, model), value)
    except OSError as error:
        if _warming.get():
            raise
        if not quiet:
            _warn(error)
    else:
        trim(folder)


def claim(model: str, digests: Iterable[str], path: str | None) -> None:
    """Note the blobs that hold a model's files, and its path. What that path held before is deleted."""
    with contextlib.suppress(OSError):
        folder = writable_folder()
        for digest in digests:
            catalog.mark_blob(folder, model, digest)
        if path and (earlier := catalog.note_path(folder, path, model, file_mode())) and not _warming.get():
            catalog.remove(folder, earlier)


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


def folders() -> list[Path]:
    """The user's own folder and the warmed one, if they exist and can be trusted."""
    own = _own_folder()
    return list(filter(_is_safe, dict.fromkeys([own, own.with_name(catalog.WARM)])))


def readable_folders() -> list[Path]:
    return folders() if scope().enabled else []


def writable_folder() -> Path:
    """The folder that entries are written to, which is made if need be. Raises `OSError` if it cannot be used."""
    if not scope().enabled:
        raise PermissionError("the cache is switched off by STROP_NO_CACHE")
    folder = _own_folder()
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
    """Bring a folder that has grown back within the limits: now, or at the end of the scope."""
    if _warming.get():
        return
    if (later := _untrimmed.get()) is not None:
        later.add(folder)
        return
    with contextlib.suppress(OSError):
        catalog.trim(folder)


def check_room(folder: Path, nbytes: int) -> None:
    if _warming.get():
        return
    most = catalog.capacity(folder, catalog.size(folder)) if nbytes > SMALL else limits.max_cache_bytes
    if nbytes > most:
        raise OSError(f"{nbytes:,} bytes are more than strop.limits.max_cache_bytes and max_cache_share allow")


def size() -> int:
    return sum(map(catalog.size, folders()))


def is_warming() -> bool:
    return _warming.get()


def _own_folder() -> Path:
    return root() / (catalog.WARM if _warming.get() else f"code-{system.user_tag()}")


def _warn(error: OSError) -> None:
    if (folder := root()) not in _warned:
        _warned.add(folder)
        logging.getLogger("strop").warning(
            "The cache in %s cannot be written (%s), so every start will compile again. "
            "Set STROP_CACHE_DIR to another folder, or STROP_NO_CACHE=1 to do without",
            folder,
            error.strerror or error,
        )


def _is_safe(folder: Path) -> bool:
    try:
        return folder.is_dir() and (system.is_trusted if folder.name == catalog.WARM else system.is_private)(folder)
    except OSError:
        return False


def _name(key: Any, model: str) -> str:
    name = hashlib.sha256(repr((_code_version(), key)).encode(errors="backslashreplace")).hexdigest()
    return f"{model}-{name}" if model else name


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
    check_room(path.parent, sum(map(len, pieces)))
    with whole_file(path, file_mode()) as file:
        file.writelines([struct.pack("<I", _checksum(path, pieces)), *pieces])


def _checksum(path: Path, pieces: list[Any]) -> int:
    return functools.reduce(lambda total, piece: zlib.crc32(piece, total), pieces, zlib.crc32(path.name.encode()))
