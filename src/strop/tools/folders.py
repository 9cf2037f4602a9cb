"""The input files in a user's folder."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from strop.errors import InputError

# Beside Pillow's. HEIC is here so that a phone's photos get an error with a remedy, and are not passed over.
SUFFIXES = {"", ".npy", ".npz", ".wav", ".heic"}


def input_files(folder: Path, results: Path | None = None) -> list[Path]:
    """Their names, relative to the folder. Hidden files and those under `results` are left out, and so are files of
    other types, with a warning."""
    from PIL import Image

    own = results and Path(os.path.relpath(results.resolve(), folder.resolve()))
    names = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    names = [name for name in names if own not in name.parents and not any(part[0] == "." for part in name.parts)]
    strays = {name.suffix.lower() for name in names} - SUFFIXES - set(Image.registered_extensions())
    inputs = [name for name in names if name.suffix.lower() not in strays]
    if strays:
        kinds = ", ".join(sorted(strays))
        warnings.warn(f"skipping {len(names) - len(inputs)} file(s) of other types: {kinds}", stacklevel=3)
    if not inputs:
        raise InputError(f"{folder} holds no images, WAV files or arrays")
    return inputs
