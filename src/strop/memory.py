"""Blocks of memory for generated code."""

import numpy as np

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned_bytes(size: int, zeroed: bool = False) -> np.ndarray:
    block = (np.zeros if zeroed else np.empty)(size + ALIGNMENT, np.uint8)
    start = -block.__array_interface__["data"][0] % ALIGNMENT
    return block[start : start + size]
