"""Seeds for the random operators that have none. Each stream gets one; it cannot be in the code, which is shared."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from strop.ir import Variable

_chosen: int | None = None


def set_seed(seed: int | None) -> None:
    """Give this seed to every stream that starts from now on. With `None`, each gets one of its own again."""
    global _chosen
    _chosen = seed


@contextmanager
def one_seed() -> Iterator[None]:
    """Have all the streams that start in this block draw the same numbers."""
    before = _chosen
    set_seed(before or 0)
    try:
        yield
    finally:
        set_seed(before)


def new_seed() -> int:
    return int.from_bytes(os.urandom(16)) if _chosen is None else _chosen


def first_value(variable: Variable, seed: int) -> np.ndarray:
    """What a variable holds at the start of a stream."""
    if not variable.random:
        return variable.initial
    bits = hashlib.shake_128(f"{seed} {variable.name}".encode()).digest(variable.initial.nbytes)
    return np.frombuffer(bits, variable.initial.dtype).reshape(variable.initial.shape)
