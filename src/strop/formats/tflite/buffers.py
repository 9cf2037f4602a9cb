"""Where the bytes of a constant lie: in the flatbuffer, past it, or in a file beside the model."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop import limits
from strop.errors import ModelError
from strop.formats.flatbuffer import Table
from strop.formats.tflite import storage
from strop.formats.tflite.records import pick
from strop.ir import TensorType
from strop.storage.external import Folder


class Buffers:
    def __init__(self, data: bytes, model: Table, folder: Folder) -> None:
        self.data, self.model, self.folder = memoryview(data), model, folder
        self.decoded: dict[Any, np.ndarray] = {}
        self.expanded = 0

    def numbered(self, index: int) -> memoryview:
        if index == 0 and not self.model["buffers"]:
            return memoryview(b"")
        buffer = pick(self.model["buffers"], index, "buffer")
        return self.inline_or_past(buffer["data"], buffer["offset"], buffer["size"])

    def inline_or_past(self, inline: memoryview | None, offset: int, size: int) -> memoryview:
        """A buffer's bytes, wherever they lie.

        Large files keep bytes after the flatbuffer. An offset of 1 is a placeholder.
        """
        if offset <= 1:
            return inline or memoryview(b"")
        if (end := offset + size) > len(self.data):
            raise ModelError(f"bytes {offset} to {end} are needed, but the file is cut off at {len(self.data)}")
        return self.data[offset:end]

    def _external(self, number: int) -> memoryview:
        buffer = next((item for item in self.model["external_buffers"] or () if item["id"] == number), None)
        if buffer is None or buffer["packing"]:
            raise ModelError(f"external buffer {number} is not described, or is packed in an unknown way")
        name = pick(self.model["external_buffer_groups"], buffer["group"], "external buffer group")["name"] or ""
        return self.folder.read(name, buffer["offset"], buffer["length"])

    def constant(self, tensor: Table, type: TensorType) -> tuple[np.ndarray | None, memoryview]:
        """A tensor's elements, if the file gives them, and the bytes that held them."""
        external = tensor.get("external_buffer")
        stored = self._external(external) if external else self.numbered(tensor["buffer"])
        if not stored and type.size and not tensor["sparsity"]:
            return None, stored
        key = (tensor["buffer"], external, tensor["type"], type.shape, id(tensor) if tensor["sparsity"] else 0)
        if key not in self.decoded:
            if tensor["sparsity"] or tensor["type"] in (*storage.WIDENED, "BOOL"):
                self.allocate(type)
            self.decoded[key] = storage.decode(stored, tensor, tensor["shape"] or ())
        return self.decoded[key], stored

    def allocate(self, type: TensorType) -> None:
        """Count an array that may be far larger than what the file spends on it."""
        self.expanded += int(type.nbytes)
        if self.expanded > limits.max_arena_bytes:
            raise ModelError(
                f"the constants expand to more than strop.limits.max_arena_bytes ({limits.max_arena_bytes})"
            )
