"""Rounding a matrix so that its errors cancel on the inputs that it will meet.

The columns are rounded one after another, and each one's error is made up for by those still to come, as far as their
inputs are correlated with its input (Frantar et al., "GPTQ", 2022).
"""

import numpy as np

PANEL = 32  # columns whose errors reach the rest of the matrix in one product

Limits = tuple[np.ndarray | int, np.ndarray | int]  # the least and the greatest code, of all weights or of each


def error_feedback(moments: np.ndarray, damping: float) -> tuple[np.ndarray, np.ndarray]:
    """The order in which to round columns whose inputs have these second moments, and a matrix in that order whose
    entry [i, j] is the share of column i's error that column j takes on. Leading axes are a batch.

    `damping` is the part of each input's power that is taken as independent of the others, since samples overstate
    their correlation.
    """
    power = np.einsum("...ii->...i", moments).astype(np.float64)
    order = np.argsort(-power.reshape(-1, power.shape[-1]).sum(0), kind="stable")  # the strongest get the most help
    power = power[..., order]
    typical = np.median(power, -1, keepdims=True) + 1e-6 * power.mean(-1, keepdims=True) + 1e-30
    damped = moments[..., order[:, None], order].astype(np.float64)
    np.einsum("...ii->...i", damped)[...] += damping * (power + typical)
    upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]  # damped = upper @ upper.T
    return order, (upper / np.einsum("...ii->...i", upper)[..., None, :]).astype(np.float32)


def round_with_feedback(
    weights: np.ndarray, steps: np.ndarray, limits: Limits, order: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """The integer codes of `weights` [..., outputs, depth], each in units of its element of `steps`."""

    def by_column(array: np.ndarray | int) -> np.ndarray:
        if np.ndim(array):
            array = np.ascontiguousarray(np.broadcast_to(array, weights.shape)[..., order].swapaxes(-1, -2), np.float32)
        return np.broadcast_to(np.float32(array), weights.swapaxes(-1, -2).shape)

    columns, steps, least, greatest = map(by_column, (weights, steps, *limits))
    inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    codes, errors = np.empty((2, *columns.shape), np.float32)
    taken_on = np.swapaxes(shares, -1, -2)
    depth = len(order)
    for start in range(0, depth, PANEL):
        stop = min(start + PANEL, depth)
        panel = columns[..., start:stop, :] + taken_on[..., start:stop, :start] @ errors[..., :start, :]
        for i in range(start, stop):
            within = taken_on[..., i : i + 1, start:i] @ errors[..., start:i, :]
            wanted = panel[..., i - start, :] + within[..., 0, :]
            codes[..., i, :] = np.rint(wanted * inverses[..., i, :]).clip(least[..., i, :], greatest[..., i, :])
            errors[..., i, :] = columns[..., i, :] - codes[..., i, :] * steps[..., i, :]
    return np.swapaxes(codes, -1, -2)[..., np.argsort(order)]
