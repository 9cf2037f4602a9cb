"""Models that load from their weights alone: a folder of safetensors, a GGUF file, or an encoder-decoder export.

Their networks are described here in strop's operators, over a paged cache.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.errors import InputError, ModelError
from strop.generation.checkpoints.engine import PagedEngine
from strop.generation.checkpoints.files import CONFIG, file_names, json_object
from strop.ir import Graph
from strop.runtime.model import Model, load
from strop.runtime.source import Source
from strop.settings import Workload
from strop.storage.external import Folder

POOL = {"pages": 128, "columns": 32, "rows": 2}
PROMPTS_AND_TOKENS = Workload(decodes=True, typical={**POOL, "tokens": 64, "sequences": 2})
BEAMS = Workload(decodes=True, typical={**POOL, "tokens": 5, "sequences": 5})
SOURCES = Workload(typical={**POOL, "tokens": 64, "count": 4})
WORKLOADS = {None: PROMPTS_AND_TOKENS, "decoder": BEAMS, "encoder": SOURCES}


@dataclass(frozen=True)
class Checkpoint:
    """The reader of a `Source`, with the arguments of `reader.read_graph`."""

    names: tuple[str, ...]
    side: str | None = None
    bits: int | None = None
    half_cache: bool = False

    def __call__(self, files: Folder) -> Graph:
        from strop.generation.checkpoints.reader import read_graph

        return read_graph(files, self.names, self.side, self.bits, self.half_cache)


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    return file_names(Path(path)) is not None


def open_engine(path: str | os.PathLike[str], bits: int | None = None, **options: Any) -> PagedEngine:
    """`bits` quantises weights that are floats. `options` are those of `strop.load`."""
    if bits not in (None, 8, 4):
        raise InputError(f"bits must be 8 or 4, not {bits!r}")
    if not (names := file_names(path := Path(path))):
        raise ModelError(f"{path}: it is not a GGUF file, nor a folder with safetensors")
    precision = options.get("precision", 32)

    def loaded(side: str | None) -> Model:
        # A decoder waits for memory, so at 8 bits every weight should be a byte; blocks make that accurate enough.
        own_bits = bits or (8 if precision == 8 and side != "encoder" else None)
        reader = Checkpoint(tuple(names), side, own_bits, half_cache=bits is not None or precision != 32)
        source = Source.of_files(reader, path.parent if path.is_file() else path, names)
        return load(source, **{"workload": WORKLOADS[side], **options})

    if path.is_file() or not _has_encoder(path / CONFIG):
        return PagedEngine(loaded(None))
    return PagedEngine(loaded("decoder"), loaded("encoder"))


def _has_encoder(config: Path) -> bool:
    try:
        return bool(json_object(config.read_bytes(), str(config)).get("is_encoder_decoder"))
    except OSError as error:
        raise ModelError(f"{config}: {error.strerror}") from None
