"""Which files make up a checkpoint."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from strop.errors import ModelError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ENCODER, DECODERS = "encoder_model.onnx", ("decoder_model.onnx", "decoder_model_merged.onnx")
PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf$")  # of a GGUF file that llama.cpp has split
USUAL_QUANTIZATION = "Q4_K_M"


def file_names(path: Path) -> list[str] | None:
    """Those of a GGUF file, or in a folder the configuration and then the weights. `None` if it is no checkpoint."""
    if path.is_file():
        return _gguf_parts(path.name) if is_gguf(path) else None
    weights = _safetensors(path) or _encoder_and_decoder(path)
    return [CONFIG, *weights] if weights else None


def is_gguf(path: Path) -> bool:
    """By its suffix or else by its content, since Ollama names its files by their hashes."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def choose_gguf(files: Iterable[str], choice: str | None = None) -> list[str]:
    """The parts of the one GGUF model that `choice` names, by its file or its quantisation; else nothing."""
    models: dict[str, list[str]] = {}
    for name in sorted(files):
        if name.endswith(".gguf") and "mmproj" not in name:
            models.setdefault(PART.sub(r"\1.gguf", name), []).append(name)
    ending = re.compile(rf"(^|[-._/]){re.escape(choice or USUAL_QUANTIZATION)}(\.gguf)?$", re.IGNORECASE)
    found = [name for name, parts in models.items() if ending.search(name) or choice in parts]
    if len(models) == 1 and choice is None:
        found = list(models)
    if len(found) != 1:
        return []
    return found if found[0] in models[found[0]] else models[found[0]]  # some are published both whole and split


def json_object(data: bytes, name: str) -> dict[str, Any]:
    try:
        content = json.loads(data)
    except (RecursionError, ValueError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{name} does not hold a JSON object")
    return content


def _gguf_parts(name: str) -> list[str]:
    """The file, or all parts of one that llama.cpp has split."""
    if not (split := PART.fullmatch(name)):
        return [name]
    return [f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf" for i in range(int(split[2]))]


def _safetensors(folder: Path) -> list[str]:
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    if not (index := folder / INDEX).is_file():
        return []
    shards = json_object(index.read_bytes(), str(index)).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(f"{index} has no weight_map from tensors to files")
    return sorted(set(shards.values()))


def _encoder_and_decoder(folder: Path) -> list[str]:
    """As optimum exports them."""
    for place in ("", "onnx/"):
        decoders = [place + name for name in DECODERS if (folder / place / name).is_file()]
        if decoders and (folder / place / ENCODER).is_file():
            return [place + ENCODER, decoders[0]]
    return []
