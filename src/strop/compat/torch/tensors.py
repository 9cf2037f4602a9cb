"""Tensors as arrays and back, with no copy; and a cheap test of whether a tensor has changed."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch

from strop.compat import dlpack

COLUMNS = 4093  # a prime, so that rows of a matrix which change places do not stay in their columns


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Not `Tensor.numpy`, after which the tensor could never be resized."""
    return dlpack.to_array(torch.utils.dlpack.to_dlpack(tensor.detach().resolve_conj().resolve_neg()))


def to_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array) if array.dtype.isbuiltin == 1 else torch.from_dlpack(dlpack.to_capsule(array))


def stamp(tensor: torch.Tensor) -> tuple[bytes, int]:
    """A value that changes with the tensor's elements.

    A tensor's version misses writes through `.data`. So its storage is marked copy-on-write, with nothing to share
    it: PyTorch clears that mark, at no cost, before any write. Memory that others can write to is summed every time.
    """
    storage: Any = tensor.untyped_storage()
    if not (torch._C._is_cow_tensor(tensor) and hasattr(storage, "strop_checksum")):
        if not storage.resizable() or storage.is_shared():  # NumPy has it too, or a file, or another process
            return _checksum(tensor.detach().reshape(-1).contiguous().view(torch.uint8)), 0
        storage.strop_checksum = _checksum(torch.empty(0, dtype=torch.uint8).set_(storage))
        torch._lazy_clone(tensor.detach())
    return storage.strop_checksum, int(tensor.storage_offset())


def _checksum(tensor: torch.Tensor) -> bytes:
    """Sums of words by columns, which run at the speed of memory as no hash does."""
    data = to_array(tensor)
    whole = data.size - data.size % (8 * COLUMNS)
    digest = hashlib.sha256(data[whole:].data)
    if whole:
        digest.update(data[:whole].view(np.uint64).reshape(-1, COLUMNS).sum(0).data)
    return digest.digest()
