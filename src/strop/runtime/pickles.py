"""A model as a pickle: one call of `restore`, on one record of plain data. Both names here are therefore fixed.

    format     3
    name       the file's name without its folder, for messages
    file       its bytes; or `None`, if `content` is a graph or a reader
    files      the bytes of its other files, by the names under which it refers to them
    objects    in the terms of `plain_data`: content, names, rewrites, options, part, placement, shapes and state

Formats 1 and 2 pickled strop's own objects as they were. `migrate` reads their attributes.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Graph, Variable
from strop.runtime.compiled import Compiled
from strop.runtime.model import Model
from strop.runtime.options import Options
from strop.runtime.placement import Placement
from strop.runtime.plain_data import Decoder, Encoder
from strop.runtime.source import File, Source
from strop.runtime.summary import Part
from strop.settings import RENAMED, Settings
from strop.storage.external import Folder

FORMAT = 3


def record(compiled: Compiled, shapes: Mapping[str, Any], state: Mapping[Variable, np.ndarray]) -> dict[str, Any]:
    source = compiled.source
    source.check_files()
    contents = {where: blob.data.tobytes() for where, blob in source.folder.files.items()}
    objects = {
        "content": None if isinstance(source.content, File) else _without_folders(source.content),
        "names": source.names,
        "rewrites": source.rewrites,
        "options": compiled.options,
        "part": compiled.part,
        "placement": compiled.place,
        "shapes": {name: list(shape) for name, shape in shapes.items()},
        # Unseeded random numbers do not travel, or every worker that is sent the model would draw the same.
        "state": {variable: array for variable, array in state.items() if not variable.random},
    }
    return {
        "format": FORMAT,
        "name": os.path.basename(source.label) if isinstance(source.content, File) else "",
        "file": source.file_bytes() if isinstance(source.content, File) else None,
        "files": {name: contents[where] for name, where in source.folder.places.items()},
        "objects": Encoder().encode(objects),
    }


def restore(record: dict[str, Any]) -> Model:
    """The model counts as one given as bytes, since its weights may never have been on this machine's disk."""
    if record["format"] > FORMAT:
        raise ModelError(f"this model was pickled by a later strop, in format {record['format']}; upgrade strop")
    objects = Decoder().decode(record["objects"])
    content = objects["content"] if record["file"] is None else Source.open(record["file"]).content
    folder = Folder.holding(record["files"])
    source = Source(content, record["name"], None, folder, objects["rewrites"], objects["names"])
    model = Model(Compiled(source, objects["options"], objects["part"], objects["placement"]), objects["shapes"])
    model.__setstate__(objects["state"])
    return model


def migrate(source: Any, options: Any, part: Any, place: Any, shapes: Any) -> Model:
    """A model from the objects in a pickle of format 1 or 2, which `pickle` has filled with their old attributes."""
    old, folder = vars(source), vars(source)["folder"]
    if hasattr(folder, "places"):
        folder = Folder.holding({name: folder.files[where] for name, where in folder.places.items()})
    else:  # format 1 had only the path of the folder
        folder = Folder(folder)
    label, rewrites = os.path.basename(old["path"] or ""), old.get("rewrites", ())
    new = Source(Source.open(old["content"]).content, label, None, folder, rewrites)
    settings = options.settings
    settings = Settings(settings.precision, _renamed(settings.force), _renamed(settings.skip))
    options = Options(**{**vars(options), "settings": settings})
    if place is not None:  # a `functools.partial`
        place = Placement(place.keywords["devices"], dict(place.keywords["pins"] or {}))
    return Model(Compiled(new, options, Part(**vars(part)), place), shapes)


def _renamed(names: tuple[str, ...]) -> tuple[str, ...]:
    parts = [name.partition("/") for name in names]
    return tuple(RENAMED.get(method, method) + slash + candidate for method, slash, candidate in parts)


def _without_folders(content: Any) -> Any:
    """A graph that was read from a file lists the paths of its external data."""
    if not isinstance(content, Graph) or not content.metadata.get("files"):
        return content
    names = [os.path.basename(path) for path in content.metadata["files"]]
    return replace(content, metadata=content.metadata | {"files": names})
