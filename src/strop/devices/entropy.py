"""This process's seed for the random operators that have none. It cannot be in the code, which processes share."""

from __future__ import annotations

import hashlib
import os

import numpy as np

from strop import system
from strop.ir import Variable

_seed = b""


def set_seed(seed: int | None = None) -> None:
    """Choose the numbers of the streams that start from now on; by default, ones that no other process has."""
    global _seed
    _seed = os.urandom(16) if seed is None else f"{seed}:".encode()


def first_value(variable: Variable) -> np.ndarray:
    """What a variable holds at the start of a stream."""
    if not variable.random:
        return variable.initial
    bits = hashlib.shake_128(_seed + variable.name.encode()).digest(variable.initial.nbytes)
    return np.frombuffer(bits, variable.initial.dtype).reshape(variable.initial.shape)


set_seed()
system.at_fork(after_in_child=set_seed)
