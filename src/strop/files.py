"""Writing files so that they appear whole or not at all."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO


@contextmanager
def whole_file(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only if the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or /dev/null must not be replaced
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(temporary, target)
    except BaseException as error:
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = os.fspath(path)
        if os.path.exists(temporary):
            os.unlink(temporary)
        raise


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raise now, before long work, if `path` is a folder or lies in none."""
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not os.path.exists(path) and not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))


def write_whole(path: str | os.PathLike[str], data: bytes | str, mode: int = 0o666) -> None:
    """Write bytes, or text as UTF-8."""
    with whole_file(path, mode) as file:
        file.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)
