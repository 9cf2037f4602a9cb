"""A text file as samples for a language model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.runtime.binding import Spec
from strop.runtime.model import Model
from strop.tools.inputs import read_lines

TOKENS = 256  # in a sample, unless the model fixes its length
MOST_TOKENS = 1 << 15  # more change next to nothing, so the samples are spread over a longer text


def text_samples(model: Model, path: Path, folder: Path | None) -> list[tuple[np.ndarray, ...]]:
    ids = next((spec for spec in model.inputs if "input_ids" in spec.name or spec.name == "tokens"), None)
    if ids is None:
        raise InputError(f"{path} is text, but the model has no input called input_ids")
    length = ids.shape[-1] if isinstance(ids.shape[-1], int) else TOKENS
    tokens = _tokenizer(folder).encode("\n".join(read_lines(path))).ids
    if isinstance(ids.shape[-1], int) and len(tokens) < length:
        raise InputError(f"{path} has {len(tokens)} tokens, but the model takes {length}")
    pieces = [tokens[start : start + length] for start in range(0, max(len(tokens) - length, 0) + 1, length)]
    chosen = filter(None, pieces[:: -(-len(pieces) * length // MOST_TOKENS)])
    return [tuple(_feed(spec, ids, np.array([piece])).astype(spec.dtype) for spec in model.inputs) for piece in chosen]


def _tokenizer(folder: Path | None) -> Any:
    places = [each / "tokenizer.json" for each in (folder, folder.parent)] if folder else []
    if not (path := next(filter(Path.exists, places), None)):
        raise InputError("text needs the model's tokenizer.json, in the model's folder")
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError("text needs a tokenizer: install strop with its `generate` extra") from error
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises no class of its own
        raise InputError(f"{path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _feed(spec: Spec, ids: Spec, tokens: np.ndarray) -> np.ndarray:
    """An input by its usual name. Any other is zeros, and a cache is empty."""
    if spec is ids:
        return tokens
    if "attention_mask" in spec.name:
        return np.ones_like(tokens)
    if "position" in spec.name:
        return np.arange(tokens.size)[None]
    if "token_type" in spec.name:
        return np.zeros_like(tokens)
    return np.zeros([dim if isinstance(dim, int) else int(axis == 0) for axis, dim in enumerate(spec.shape)])
