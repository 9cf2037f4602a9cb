"""What the files in a folder of the cache belong to, and which of them may go.

    KEY                 an entry that serves any model, such as compiled kernels
    MODEL-KEY           an entry of one model: its summary, or a plan
    DIGEST.blob         large data: packed weights, or the copy of a model's file
    MODEL-DIGEST.uses   an empty file, which says that the model needs this blob
    HASH.path           a path, and the model that was last loaded from it

MODEL is a digest of the model's files. No file is ever edited, so processes need no lock. Any file may vanish at any
time: the worst that follows is a compilation. A process that has mapped a deleted blob keeps it until it lets go.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from strop import limits
from strop.files import write_whole

WARM = "warm"  # the folder that `strop warm` fills
ABANDONED = 3600  # seconds after which a temporary file has lost its writer


@dataclass
class Holding:
    """The files of one model in one folder. Those that belong to no model have the `model` ""."""

    folder: Path
    model: str
    paths: list[str] = field(default_factory=list)
    nbytes: int = 0
    last_use: float = 0.0

    @property
    def is_warmed(self) -> bool:
        return self.folder.name == WARM


def mark_blob(folder: Path, model: str, digest: str) -> None:
    """Note that the model needs this blob, if the folder has it."""
    marker = folder / f"{model}-{digest}.uses"
    if not marker.exists() and (folder / f"{digest}.blob").exists():
        marker.touch(0o644)


def note_path(folder: Path, path: str, model: str, mode: int) -> str | None:
    """Note that `path` holds this model. The result is the one that it held before, if no other path has that."""
    note = folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.path"
    earlier, _ = _read_note(note)
    if earlier == model:
        os.utime(note)
        return None
    write_whole(note, f"{model} ".encode() + os.fsencode(path), mode)
    if not earlier:
        return None
    others = [other for held, other in map(_read_note, folder.glob("*.path")) if held == earlier]
    return None if any(map(os.path.exists, others)) else earlier


def holdings(folder: Path) -> list[Holding]:
    files, found = _scan(folder), dict[str, Holding]()
    marked = {_blob_of(name) for name in files if name.endswith(".uses")}
    for name, status in files.items():
        if name in marked or name.endswith(".path"):
            continue
        holding = found.setdefault(_model_of(name), Holding(folder, _model_of(name)))
        counted = files.get(_blob_of(name), status) if name.endswith(".uses") else status
        holding.nbytes += counted.st_size
        holding.last_use = max(holding.last_use, _last_use(status))
    for model, path in sorted(_read_note(folder / name) for name in files if name.endswith(".path")):
        if path and model in found:
            found[model].paths.append(path)
    return list(found.values())


def remove(folder: Path, model: str) -> None:
    """Delete a model's files, but for the blobs that other models need."""
    names = set(_scan(folder))
    own = {name for name in names if _model_of(name) == model}
    needed = {_blob_of(name) for name in names - own if name.endswith(".uses")}
    blobs = {_blob_of(name) for name in own if name.endswith(".uses")} - needed
    notes = {name for name in names if name.endswith(".path") and _read_note(folder / name)[0] == model}
    _delete(folder, blobs)
    # The marker of a blob that could not be deleted stays, so that the blob is still listed with its model.
    stuck = {name for name in own if _blob_of(name) in blobs and (folder / _blob_of(name)).exists()}
    _delete(folder, (own | notes) - stuck)


def empty(folder: Path) -> None:
    _delete(folder, _scan(folder))


def size(folder: Path) -> int:
    return sum(status.st_size for status in _scan(folder).values())


def trim(folder: Path) -> None:
    """Delete the files that were used longest ago, down to the limits."""
    files = _scan(folder)
    most, now = capacity(folder, sum(status.st_size for status in files.values())), time.time()
    entries = [name for name in files if not name.endswith((".tmp", ".uses"))]
    entries.sort(key=lambda name: _last_use(files[name]), reverse=True)
    doomed = {name for name in files if name.endswith(".tmp") and now - files[name].st_mtime > ABANDONED}
    total = 0
    for count, name in enumerate(entries):
        total += files[name].st_size
        if total > most or count >= limits.max_cache_entries:
            doomed.add(name)
    kept = files.keys() - doomed
    _delete(folder, doomed | {name for name in files if name.endswith(".uses") and _blob_of(name) not in kept})


def capacity(folder: Path, used: int) -> int:
    """The bytes that the folder may hold: its share of the room that it has or could have, within the fixed limit."""
    import shutil

    return int(min(limits.max_cache_bytes, limits.max_cache_share * (shutil.disk_usage(folder).free + used)))


def _scan(folder: Path) -> dict[str, os.stat_result]:
    files = {}
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(FileNotFoundError):  # another process has just deleted or renamed it
            files[entry.name] = entry.stat()
    return files


def _delete(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):  # Windows keeps what a process has open
            os.unlink(folder / name)


def _read_note(note: Path) -> tuple[str, str]:
    """The model and the path, which are empty if the note is missing."""
    try:
        model, _, path = os.fsdecode(note.read_bytes()).partition(" ")
    except (OSError, ValueError):
        return "", ""
    return model, path


def _model_of(name: str) -> str:
    return name.rpartition("-")[0]


def _blob_of(marker: str) -> str:
    return marker.rpartition("-")[2].removesuffix(".uses") + ".blob"


def _last_use(status: os.stat_result) -> float:
    """When a file was last used. A blob's time of change is its seal, so its use shows in the time of access."""
    return max(status.st_atime, status.st_mtime)
