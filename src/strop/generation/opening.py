"""Opens a model of any kind: its network, its tokenizer and its settings. No file is read after that."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from strop.errors import InputError, ModelError
from strop.generation.checkpoints import is_checkpoint, open_engine
from strop.generation.checkpoints.files import choose_gguf, is_gguf
from strop.generation.exported import load_export
from strop.generation.folder import DecoderFolder, graphs_in
from strop.generation.rules import GenerationConfig
from strop.generation.text.from_folder import read_tokenizer
from strop.generation.text.from_gguf import GgufTokenizer
from strop.generation.text.tokenizer import Tokenizer


class OpenModel(NamedTuple):
    engine: Any  # an `Engine`; if there is a `start_token`, one with `encode` and `source_limit`
    tokenizer: Tokenizer
    config: GenerationConfig
    start_token: int | None = None  # with which the decoder of an encoder-decoder begins

    @property
    def ends(self) -> list[int]:
        """The tokens that end an answer."""
        return sorted(token for token in self.tokenizer.stop_tokens if 0 <= token < self.engine.vocabulary)


def open_model(path: Path, bits: int | None, options: dict[str, Any]) -> OpenModel:
    """`path` is a folder or a file on the disk. `options` are those of `strop.load`."""
    if file := _gguf_file(path):
        return _open_gguf(file, bits, options)
    folder = DecoderFolder(path)
    if path.is_file() and path.suffix not in (".onnx", ".safetensors") and not folder.config:
        raise ModelError(f"{path} is not a GGUF, safetensors or ONNX file")
    tokenizer = read_tokenizer(folder)
    engine: Any
    if _runs_from_weights(path, folder, bits):
        engine = open_engine(folder.path, bits, **options)
    elif bits is not None:
        raise InputError(
            f"bits is for safetensors and GGUF files; for an export, use `strop quantize --weights {bits}`"
        )
    else:
        engine = load_export(folder, options)
    try:
        config = GenerationConfig.read(folder.generation, engine.vocabulary)
    except ModelError as error:
        raise ModelError(f"{folder.path}: {error}") from None
    return OpenModel(engine, tokenizer, config, _start_token(folder, engine) if folder.has_encoder else None)


def _gguf_file(path: Path) -> Path | None:
    """`path` if it is a GGUF file, or the one to take from a folder that has no other weights."""
    if not path.is_dir():
        return path if is_gguf(path) else None
    names = sorted(file.name for file in path.glob("*.gguf"))
    if not names or is_checkpoint(path) or graphs_in(path):
        return None
    if not (chosen := choose_gguf(names)):
        raise ModelError(f"{path} has several models; give the path of one: {', '.join(names)}")
    return path / chosen[0]


def _open_gguf(path: Path, bits: int | None, options: dict[str, Any]) -> OpenModel:
    engine = open_engine(path, bits, **options)
    try:
        return OpenModel(engine, GgufTokenizer(engine.model.metadata["gguf"]), GenerationConfig())
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"{path}: its tokenizer cannot be read: {error}") from None


def _runs_from_weights(path: Path, folder: DecoderFolder, bits: int | None) -> bool:
    """Whether to describe the network from its weights. In a folder, a decoder's export goes before safetensors."""
    if folder.has_encoder:
        return True
    if path.is_file():
        return path.suffix != ".onnx" and is_checkpoint(folder.path)
    return is_checkpoint(path) and (bits is not None or not graphs_in(path))


def _start_token(folder: DecoderFolder, engine: Any) -> int:
    token = (folder.config | folder.generation).get("decoder_start_token_id")
    if type(token) is not int or not 0 <= token < engine.vocabulary:
        raise ModelError(f"{folder.path}: decoder_start_token_id must be one of the model's tokens, not {token!r}")
    return token
