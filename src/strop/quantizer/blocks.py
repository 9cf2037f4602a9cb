"""A float matrix as 8-bit or 4-bit codes, with a scale for each block of a row, as in Q8_0, Q4_0 and MatMulNBits."""

from typing import NamedTuple

import numpy as np

from strop.errors import ModelError
from strop.quantizer.rounding import error_feedback, round_with_feedback

BLOCK = 32
LIMITS = {8: (-127, 127), 4: (-8, 7)}
# The codes at which a block's largest weight is tried. It gets the negative end, which has one code more.
PEAK_CODES = (-8.0, -7.0, -7.5, -8.4, -8.8)
CHUNK = 1 << 16  # weights searched at a time, so that they stay in cache
FEEDBACK_CHUNK = 1 << 22  # weights rounded at a time with error feedback, which bounds its memory
DAMPING = 0.02
LARGEST_SCALE = float(np.finfo(np.float16).max)


class Blocks(NamedTuple):
    """`codes` is int8 [outputs, depth]. `scales` is float16 [outputs, blocks], and may be negative at 4 bits."""

    codes: np.ndarray
    scales: np.ndarray
    block: int

    def dequantize(self) -> np.ndarray:
        return self.codes * _spread(self.scales, self.block, self.codes.shape[1])


def quantize_blocks(
    weights: np.ndarray, bits: int, block: int = BLOCK, moments: np.ndarray | None = None, positive: bool = False
) -> Blocks:
    """Quantises `weights` [outputs, depth], of any float type, symmetrically. A row's last block may be short.

    `moments` describes the inputs x of the matrix. The mean of x * x, [depth], steers the choice of scales. The mean of
    the outer product, [depth, depth], also lets the rounding errors of a row cancel.
    `positive` forbids negative scales.
    """
    outputs, depth = weights.shape
    power = moments.diagonal() if moments is not None and moments.ndim == 2 else moments
    importance = None if power is None else _padded(_importance(power)[None], block)[0]
    codes = np.empty((outputs, depth), np.int8)
    scales = np.empty((outputs, -(-depth // block)), np.float16)
    for rows in _row_chunks(weights, CHUNK):
        codes[rows], scales[rows] = _nearest(weights[rows], bits, block, importance, positive)
    if moments is not None and moments.ndim == 2:
        feedback = error_feedback(moments, DAMPING)
        for rows in _row_chunks(weights, FEEDBACK_CHUNK):
            steps = _spread(scales[rows], block, depth)
            codes[rows] = round_with_feedback(weights[rows], steps, LIMITS[bits], *feedback)
    return Blocks(codes, scales, block)


def _row_chunks(weights: np.ndarray, size: int) -> list[slice]:
    rows = max(1, size // max(1, weights.shape[1]))
    return [slice(start, start + rows) for start in range(0, len(weights), rows)]


def _spread(scales: np.ndarray, block: int, depth: int) -> np.ndarray:
    return np.repeat(scales.astype(np.float32), block, 1)[:, :depth]


def _padded(rows: np.ndarray, block: int) -> np.ndarray:
    missing = -rows.shape[1] % block
    return np.pad(rows, ((0, 0), (0, missing))) if missing else rows


def _importance(power: np.ndarray) -> np.ndarray:
    """What an error costs in each column. No column is free, since the samples may have missed its input."""
    return (power / (power.mean() + 1e-30) + 1e-3).astype(np.float32)


def _nearest(
    rows: np.ndarray, bits: int, block: int, importance: np.ndarray | None, positive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales of some rows, with each weight rounded to the nearest code."""
    count, depth = rows.shape
    # With a block in each column, NumPy's loops run along the blocks and are long.
    values = np.ascontiguousarray(_padded(rows, block).reshape(-1, block).T, np.float32)
    highest, lowest = values.max(0), values.min(0)
    peaks = np.where(highest > -lowest, highest, lowest)
    if not np.all(np.abs(peaks) <= LARGEST_SCALE):
        raise ModelError("weights that are NaN, infinite or over 65504 cannot be quantised in blocks")
    if bits == 8:
        scales = np.abs(peaks) / LIMITS[bits][1]
    else:
        peaks = -np.maximum(highest * 8 / 7, -lowest) if positive else peaks
        costs = None if importance is None else np.tile(importance.reshape(-1, block).T, count)
        scales = peaks * _best_steps(values * _inverse(peaks), costs)
    scales = scales.astype(np.float16)
    codes = np.rint(values * _inverse(scales.astype(np.float32))).clip(*LIMITS[bits]).astype(np.int8)
    return codes.T.reshape(count, -1)[:, :depth], scales.reshape(count, -1)


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)


def _best_steps(values: np.ndarray, costs: np.ndarray | None) -> np.ndarray:
    """For each column, whose peak is 1, the 4-bit step with the least weighted squared error."""
    if costs is None:
        costs = np.abs(values) + np.float32(0.25)  # large weights tend to meet large inputs
    best_gain, best_step = np.zeros((2, values.shape[1]), np.float32)
    codes, weighted = np.empty_like(values), np.empty_like(values)
    for peak_code in PEAK_CODES:
        np.multiply(values, np.float32(peak_code), out=codes)
        np.rint(codes, out=codes).clip(*LIMITS[4], out=codes)
        np.multiply(codes, costs, out=weighted)
        overlap = np.einsum("ij,ij->j", weighted, values)
        step = overlap * _inverse(np.einsum("ij,ij->j", weighted, codes))  # least squares, given those codes
        gain = step * overlap
        best_step = np.where(gain > best_gain, step, best_step)
        best_gain = np.maximum(gain, best_gain)
    return best_step
