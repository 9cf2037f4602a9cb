"""The tensors of safetensors files, as transformers saves them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from strop.errors import ModelError
from strop.generation.checkpoints.tensors import Tensor, Tensors
from strop.storage.external import Folder

PREFIX = r"^(language_model\.|model\.)*"
UNUSED = r"(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq"
FLOATS = ("F16", "BF16", "F32", "F64")


def open_tensors(files: Folder, names: Sequence[str], stack: ExitStack) -> Tensors:
    """They can be read until `stack` closes."""
    import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
    import safetensors

    readers = {}
    for name in names:
        try:
            file = stack.enter_context(safetensors.safe_open(stack.enter_context(files.path_of(name)), "numpy"))
        except safetensors.SafetensorError as error:
            raise ModelError(f"{name} is damaged, or not a safetensors file: {error}") from None
        for key in file.keys():  # noqa: SIM118
            if not re.fullmatch(UNUSED, short := re.sub(PREFIX, "", key)):
                readers[short] = partial(_read, file, key)
    return Tensors(readers)


def _read(file: Any, key: str) -> Tensor:
    if (dtype := file.get_slice(key).get_dtype()) not in FLOATS:
        raise ModelError(f"the tensor {key!r} is {dtype}; use the model's float weights with `bits`, or a GGUF file")
    return Tensor(file.get_tensor(key))
