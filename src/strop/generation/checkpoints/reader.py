"""From a checkpoint's files to a graph. This is imported only when the cache lacks the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from strop.errors import ModelError
from strop.generation.checkpoints import (
    decoder_only,
    encoder_decoder,
    encoder_families,
    optimum_folder,
    safetensors_folder,
)
from strop.generation.checkpoints.architecture import Architecture, architecture_of
from strop.generation.checkpoints.files import CONFIG, json_object
from strop.generation.checkpoints.gguf_file import GgufFile
from strop.ir import Graph
from strop.storage.external import Folder

EXPORT = "optimum-cli export onnx --model MODEL --task text-generation-with-past FOLDER"


def read_graph(files: Folder, names: Sequence[str], side: str | None, bits: int | None, half_cache: bool) -> Graph:
    """`side` is "encoder" or "decoder" in a model that has both."""
    with ExitStack() as stack:
        if names[0] != CONFIG:
            return _read_gguf(GgufFile([stack.enter_context(files.path_of(name)) for name in names]), bits, half_cache)
        config = json_object(files.file(CONFIG).data.tobytes(), CONFIG)
        if side is None:
            sizes, tensors = _understood(config), safetensors_folder.open_tensors(files, names[1:], stack)
            return decoder_only.decoder_graph(sizes, tensors, bits, half_cache)
        check_config(config)
        if names[1].endswith(".onnx"):
            tensors = optimum_folder.open_tensors(files, *names[1:])
        else:
            tensors = safetensors_folder.open_tensors(files, names[1:], stack)
        make = encoder_decoder.encoder_graph if side == "encoder" else encoder_decoder.decoder_graph
        return make(encoder_families.sizes_of(config), tensors, bits, half_cache)


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse, by its config.json alone, a model that cannot be described."""
    if not config.get("is_encoder_decoder"):
        _understood(config)
    elif (kind := str(config.get("model_type"))) not in encoder_families.FAMILIES:
        known = ", ".join(encoder_families.FAMILIES)
        raise ModelError(f"the architecture {kind!r} is not one of {known}; run it through optimum and the drop-in")


def _read_gguf(file: GgufFile, bits: int | None, half_cache: bool) -> Graph:
    sizes = _understood(file.config())
    graph = decoder_only.decoder_graph(sizes, file.tensors(sizes), bits, half_cache or file.is_quantized)
    graph.metadata["gguf"] = file.text_fields()
    return graph


def _understood(config: Mapping[str, Any]) -> Architecture:
    try:
        return architecture_of(config)
    except ModelError as error:
        raise ModelError(f"{error}. Export the model with `{EXPORT}`, and give that folder") from None
