"""The models of one region, for the sets of weights that it meets.

Weights that are compiled in are packed once and can be folded and transformed, which gains more than hashing all their
bytes on each call costs. A hash also needs nothing of PyTorch but a tensor's address, and sees every kind of write.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from strop.errors import InputError
from strop.formats.aten.fx import to_array
from strop.runtime.bounded import BoundedTable
from strop.runtime.model import Model

MODULES = 32  # whose weights stay compiled in, where several share a graph
BYTES_PER_THREAD = 8 << 20  # from which hashing repays starting a thread

Runner = tuple[Model, list[int]]  # a model, and the positions of the arguments that it takes


class Entry(NamedTuple):
    digest: Hashable
    runner: Runner
    tensors: Sequence[torch.Tensor]  # frozen ones are known by identity, so they must stay alive


class WeightSets:
    """The first set is compiled in at once. Others are read as inputs, by one model for all, until they have lasted
    for some calls: the more sets have been compiled, the more calls. So weights that keep changing cost no compiling.
    """

    def __init__(
        self,
        positions: Sequence[int],
        compile: Callable[[Mapping[int, np.ndarray]], Runner],
        freeze: bool,
        threads: int,
    ) -> None:
        self.positions, self.compile, self.freeze, self.threads = positions, compile, freeze, threads
        self.entries = BoundedTable[Hashable, Entry]()  # by the identities of the tensors
        self.calls = BoundedTable[Hashable, int]()  # for sets that are not compiled in
        self.compiled = 0
        self.general: Runner | None = None
        self.lock = threading.Lock()

    def find(self, arguments: Sequence[Any]) -> Runner:
        """A model that gives the results for the weights among these arguments, as they are now."""
        tensors = [arguments[i] for i in self.positions]
        owner = tuple(map(id, tensors))
        digest = None if self.freeze else fingerprint(tensors, self.threads)
        if (entry := self.entries.get(owner)) is not None and entry.digest == digest:
            return entry.runner
        with self.lock:
            if (entry := self.entries.get(owner)) is not None and entry.digest == digest:
                return entry.runner
            calls = self.calls.get((owner, digest), 0)
            if calls < self._patience():
                self.calls.put((owner, digest), calls + 1, 4 * MODULES)
                self.general = self.general or self.compile({})
                return self.general
            self.calls.pop((owner, digest), None)
            self.entries.put(owner, entry := self._compile_in(tensors), MODULES)
            return entry.runner

    def _patience(self) -> int:
        return 0 if self.freeze and self.compiled < MODULES else 4 * self.compiled**2

    def _compile_in(self, tensors: Sequence[torch.Tensor]) -> Entry:
        """The copies are hashed, since another thread may write to the tensors meanwhile."""
        copies = [each.detach().clone() for each in tensors]
        runner = self.compile({i: to_array(each) for i, each in zip(self.positions, copies)})
        self.compiled += 1
        return Entry(None, runner, tensors) if self.freeze else Entry(fingerprint(copies, self.threads), runner, ())


def fingerprint(tensors: Sequence[torch.Tensor], threads: int) -> Hashable:
    """A 128-bit hash of every byte of these dense tensors, at the speed of memory."""
    count = min(threads, sum(each.nbytes for each in tensors) // BYTES_PER_THREAD) if threads > 1 else 1
    if count <= 1:
        return _hash_share(tensors, 0, 1)
    with ThreadPoolExecutor(count - 1) as pool:
        others = [pool.submit(_hash_share, tensors, share, count) for share in range(1, count)]
        return _hash_share(tensors, 0, count), *[each.result() for each in others]


def _hash_share(tensors: Sequence[torch.Tensor], share: int, count: int) -> bytes:
    """Each share is a like part of every large tensor, and some of the small ones whole."""
    digest = xxhash.xxh3_128()
    for i, tensor in enumerate(tensors):
        address, size = tensor.data_ptr(), tensor.nbytes
        if size and not tensor.untyped_storage().nbytes():
            raise InputError("a weight's memory has been freed")
        start, end = size * share // count, size * (share + 1) // count
        if size < BYTES_PER_THREAD // 8:
            start, end = 0, size if i % count == share else 0
        digest.update((ctypes.c_char * (end - start)).from_address(address + start))
    return digest.digest()
