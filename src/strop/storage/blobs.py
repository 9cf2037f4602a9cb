"""Bytes that never change, known by a digest: a model's file as it was loaded, or packed weights.

Large ones are files in the cache, where its scope allows weights. They are mapped, so processes share their pages and
unread ones cost nothing. A file ends in a checksum, which is tested only if its time of change is not a seal:

- `SEAL` says that it was written whole, and has reached the disk.
- This boot's seal says only that it was written whole. That spares a first load the wait for the disk.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from strop import system
from strop.files import whole_file
from strop.storage import cache, catalog
from strop.storage.memory import aligned_bytes, mapped, release_pages

T = TypeVar("T")
MAPPED = 8 << 20  # bytes from which a blob is a file; each mapping takes a descriptor
CHUNK = 4 << 20
MOST_HASHERS = 8
SEAL = 10**18  # a time of change, in nanoseconds
TRAILER = 4

# Gives all the bytes to its argument, piece by piece, and returns their digest. It may be called again.
Fill = Callable[[Callable[[Any], object]], str]


@dataclass(eq=False)
class Blob:
    digest: str
    data: np.ndarray  # of bytes, read-only

    def check(self) -> None:
        """Raise `ModelError` if the bytes have been lost. A copy cannot lose them."""


def from_bytes(data: bytes) -> Blob:
    digest = digest_of(data)
    if len(data) < MAPPED:
        return _in_memory(partial(_whole, data, digest), len(data))
    with contextlib.suppress(OSError):
        return find(digest, len(data), compile_only=True)
    if cache.scope().weights:
        return make(partial(_whole, data, digest), len(data), compile_only=True)
    return Blob(digest, np.frombuffer(data, np.uint8))


def make(fill: Fill, most: int, compile_only: bool = False) -> Blob:
    """A blob of at `most` so many bytes: in the cache, else in a nameless file, else in memory."""
    if most >= MAPPED and cache.scope().weights:
        with contextlib.suppress(OSError):
            if compile_only:  # the copy of a file must leave room for its packed weights, or each would evict the other
                cache.check_room(cache.writable_folder(), 2 * most)
            return _open(*_write(fill, most), compile_only)
        import tempfile

        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            digest = _fill_file(fill, file)
            return Blob(digest, mapped(file, compile_only)[:-TRAILER])
    return _in_memory(fill, most)


def find(digest: str, size: int, compile_only: bool = False) -> Blob:
    """The cache's blob with this digest. Raises `OSError` unless it is there and whole."""
    for folder in cache.readable_folders():
        with contextlib.suppress(OSError, ValueError):
            return _open(folder / f"{digest}.blob", size, compile_only)
    raise FileNotFoundError(digest)


def keep(blob: Blob) -> None:
    """See that the cache has the blob, for the scope's model. It may have lost it since it was made."""
    try:
        find(blob.digest, blob.data.size)
    except OSError:
        _write(partial(_whole, blob.data.data, blob.digest), blob.data.size)
    catalog.mark_blob(cache.writable_folder(), cache.scope().model, blob.digest)


def has_one_of(size: int) -> bool:
    """Whether the cache may have a blob of this size."""
    try:
        paths = [path for folder in cache.readable_folders() for path in folder.glob("*.blob")]
        return any(path.stat().st_size == size + TRAILER for path in paths)
    except OSError:
        return True


def digest_of(data: bytes | np.ndarray) -> str:
    """A digest of the digests of its chunks, so that several cores can share the work."""
    view = memoryview(data).cast("B")  # type: ignore[arg-type]
    pieces = [view[start : start + CHUNK] for start in range(0, len(view), CHUNK)]
    threads, digests = min(system.usable_cores(), MOST_HASHERS) if len(pieces) > 1 else 1, []
    for start in range(0, len(pieces), threads):
        first, *others = pieces[start : start + threads]
        waits = [_started(partial(_sha256, piece)) for piece in others]
        digests += [_sha256(first), *[wait() for wait in waits]]
        release_pages()
    return _sha256(b"".join(digests)).hex()


def hashed(pieces: Iterable[Any], write: Callable[[Any], object]) -> str:
    """As `digest_of`, for data that comes chunk by chunk. Each chunk is also written."""
    digests = []
    for piece in pieces:
        write(piece)
        digests.append(_sha256(piece))
    return _sha256(b"".join(digests)).hex()


def chunks(file: IO[bytes], size: int) -> Iterator[bytes]:
    file.seek(0)
    return (file.read(min(CHUNK, size - start)) for start in range(0, size, CHUNK))


def _started(work: Callable[[], T]) -> Callable[[], T]:
    """Start work on another thread, or do it now if none can start. The result waits for it, and gives what it gave."""
    outcome: dict[str, Any] = {}

    def run() -> None:
        try:
            outcome["result"] = work()
        except Exception as error:
            outcome["error"] = error

    def wait() -> T:
        if thread.ident is not None:
            thread.join()
        if "error" in outcome:
            raise outcome["error"]
        return outcome["result"]

    try:
        (thread := threading.Thread(target=run)).start()
    except RuntimeError:  # at a limit on threads, or as Python shuts down
        run()
    return wait


def _sha256(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


def _whole(data: Any, digest: str, write: Callable[[Any], object]) -> str:
    write(data)
    return digest


def _in_memory(fill: Fill, most: int) -> Blob:
    data, size = aligned_bytes(most), 0

    def write(piece: Any) -> None:
        nonlocal size
        data[size : size + len(piece)] = np.frombuffer(piece, np.uint8)
        size += len(piece)

    digest = fill(write)
    data.flags.writeable = False
    return Blob(digest, data[:size])


def _fill_file(fill: Fill, file: IO[bytes]) -> str:
    """Write the bytes and their checksum, and give their digest. A second thread writes while `fill` goes on."""
    checksum, batch, size = 0, list[Any](), 0
    wait: Callable[[], object] = lambda: None  # noqa: E731

    def write_batch(pieces: list[Any]) -> None:
        nonlocal checksum
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)

    def write(piece: Any) -> None:
        nonlocal batch, size, wait
        batch.append(piece)
        size += len(piece)
        if size >= CHUNK:
            wait()
            wait, batch, size = _started(partial(write_batch, batch)), [], 0

    try:
        digest = fill(write)
    finally:
        wait()
    write_batch(batch)
    file.write(zlib.crc32(digest.encode(), checksum).to_bytes(TRAILER))
    file.flush()
    return digest


def _write(fill: Fill, most: int) -> tuple[Path, int]:
    """Put a blob in the cache, and give its path and size."""
    folder = cache.writable_folder()
    cache.check_room(folder, most)
    seal = SEAL if cache.is_warming() else _seal_of_this_boot()  # an image is used on other machines
    temporary = folder / f".{os.urandom(8).hex()}.tmp"  # the name is known only at the end
    with whole_file(temporary, cache.file_mode()) as file:
        path, size = folder / f"{_fill_file(fill, file)}.blob", file.tell() - TRAILER
        if seal == SEAL:
            os.fsync(file.fileno())
    try:
        _open(path, size, compile_only=False)  # other processes may use an equal one, whose pages are better shared
    except (OSError, ValueError):
        temporary.replace(path)
        _seal(path, seal)
    finally:
        temporary.unlink(missing_ok=True)
    if model := cache.scope().model:
        catalog.mark_blob(folder, model, path.stem)
    cache.trim(folder)
    return path, size


def _open(path: Path, size: int, compile_only: bool) -> Blob:
    with cache.trusted_file(path) as file:
        status = os.fstat(file.fileno())
        if status.st_size != size + TRAILER:  # a copy that was cut short may still have the seal
            raise OSError("damaged")
        if (seal := status.st_mtime_ns) not in (SEAL, _seal_of_this_boot()):
            _verify(file, size, path.stem)
            seal = SEAL
        data = mapped(file, compile_only)[:-TRAILER]
    with contextlib.suppress(OSError):
        _seal(path, seal)
    return Blob(path.stem, data)


def _verify(file: IO[bytes], size: int, digest: str) -> None:
    """Raise `OSError` unless the file is whole, and see that it is on the disk."""
    checksum = 0
    for piece in chunks(file, size):
        checksum = zlib.crc32(piece, checksum)
    if file.read() != zlib.crc32(digest.encode(), checksum).to_bytes(TRAILER):
        raise OSError("damaged")
    with contextlib.suppress(OSError):
        os.fsync(file.fileno())


def _seal_of_this_boot() -> int:
    if not (boot := system.boot_id()):
        return SEAL
    return SEAL + (1 + zlib.crc32(boot.encode()) % 10**8) * 10**9  # whole seconds, which every file system keeps


def _seal(path: Path, seal: int) -> None:
    """Seal a blob, note its use and make it read-only: a copy over it would kill the processes that have it mapped.

    Windows refuses such a copy anyway, and could not delete a read-only file.
    """
    os.utime(path, ns=(time.time_ns(), seal))
    if os.name == "posix" and (mode := path.stat().st_mode) & 0o222:
        path.chmod(mode & 0o555)
