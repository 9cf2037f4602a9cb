"""What a model's folder says: which file is the model, how long its context is, and which tokens end an answer."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from strop.errors import ModelError
from strop.generation.checkpoints.files import is_gguf

USUAL_FILES = ("model.onnx", "decoder_model_merged.onnx")
CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


class DecoderFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """`path` is the folder, or a file of weights or a graph in it or in its `onnx` folder."""
        self._given = path = Path(path)
        places = [path] if path.is_dir() else [path.parent, path.parent.parent]
        self.path = next((place for place in places if (place / "tokenizer.json").is_file()), places[0])
        genai = _table(self.read("genai_config.json"), "model")
        self.decoder = _table(genai, "decoder")
        self.config = self.read("config.json") | genai
        self.generation = self.read("generation_config.json") or self.config  # older folders have only the one file
        if "encoder" in genai:
            raise ModelError(f"{self.path} is onnxruntime-genai's encoder-decoder; give the original, or optimum's")
        self.has_encoder = bool(self.config.get("is_encoder_decoder"))
        self.context = next((size for key in CONTEXT_KEYS if isinstance(size := self.config.get(key), int)), None)
        ends = [each.get("eos_token_id") for each in (self.config, self.generation)]
        self.stop_tokens = {i for each in ends for i in (each if isinstance(each, list) else [each]) if type(i) is int}

    def text(self, name: str) -> str | None:
        """The contents of a file, if it is there."""
        try:
            return (self.path / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.path / name}: {error}") from None

    def read(self, name: str) -> dict[str, Any]:
        """A JSON object, which is empty if its file is missing."""
        try:
            content = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.path / name}: not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{self.path / name}: expected a JSON object")
        return content

    @property
    def model(self) -> Path:
        """The exported graph."""
        if self._given.is_file():
            return self._given
        if isinstance(name := self.decoder.get("filename"), str):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ModelError(f"{self.path / 'genai_config.json'}: the model {name!r} lies outside the folder")
            return self.path / name
        found = graphs_in(self.path)
        if usual := [file for name in USUAL_FILES for file in found if file.name == name]:
            return usual[0]
        if not found:
            raise ModelError(f"{self.path} has no model.safetensors and no .onnx file; strop does not unpickle weights")
        if len(found) > 1:
            raise ModelError(f"{self.path} has several models; give the path of one: {', '.join(map(str, found))}")
        return found[0]


def graphs_in(folder: Path) -> list[Path]:
    return [*sorted(folder.glob("*.onnx")), *sorted(folder.glob("onnx/*.onnx"))]


def is_speech_model(path: Path) -> bool:
    return not is_gguf(path) and DecoderFolder(path).config.get("model_type") == "whisper"


def _table(content: dict[str, Any], key: str) -> dict[str, Any]:
    return content[key] if isinstance(content.get(key), dict) else {}
