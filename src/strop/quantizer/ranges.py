"""The range of a quantised tensor, chosen for the least error on inputs that the samples only resemble."""

from __future__ import annotations

import numpy as np

from strop.ir import Quantization, Value
from strop.quantizer.network import EVERYTHING, Interval, Network, Role, Step
from strop.quantizer.statistics import Peaks

STEPS = 255
# An unseen input's peak is taken to be a sample's, times a log-normal gain. Its spread follows that of the peaks.
SPREADS = (0.1, 0.3)
TOO_FEW_VALUES = 16  # of a channel, to tell that it is quieter than the others
BANDWIDTH = 1.4
FEW = 8  # samples, under which their spread says nothing
DEVIATES, CHANCES = np.polynomial.hermite_e.hermegauss(7)
NEAR_PEAK = 2  # values of a channel that are about as large as its peak
ROUNDING = 1 / (12 * STEPS**2)  # the squared error of rounding, as a share of the squared range
LEAST_RANGE = 1e-20
# Outside these, an activation's result changes by less than a thousandth.
READS = {"hard_swish": (-3, np.inf), "swish": (-9, np.inf), "gelu": (-3.5, np.inf), "sigmoid": (-9, 9), "tanh": (-4, 4)}


def least_error_limit(sizes: np.ndarray, peaks: Peaks) -> np.ndarray:
    """For peaks `sizes` [..., count], where to clip so that clipping and rounding lose least together."""
    gains, chances = np.exp(_spread(peaks) * DEVIATES).astype(np.float32), (CHANCES / CHANCES.sum()).astype(np.float32)
    share = min(1, NEAR_PEAK / peaks.values_per_peak)
    possible = sizes[..., None] * gains
    limit = sizes.max(-1)
    for _ in range(12):  # Newton's method on the error's slope, which is convex and piecewise linear
        weights = (possible > limit[..., None, None]) * chances
        clipped, total = share * weights.sum(-1).mean(-1), share * (weights * possible).sum(-1).mean(-1)
        limit = total / (clipped + ROUNDING)
    return limit


def _spread(peaks: Peaks) -> float:
    """The bandwidth of a kernel density estimate of the peaks' logarithms, in the median channel."""
    sizes = peaks.sizes.max(0)
    live = sizes[:, sizes.any(0)]
    if len(sizes) < FEW or not live.size:
        return SPREADS[1]
    variation = np.median(live.std(0) / live.mean(0))
    return float(np.clip(BANDWIDTH * variation * len(sizes) ** -0.2, *SPREADS))


def useful_interval(network: Network, x: Value) -> Interval:
    """Outside this, a tensor has no values or its readers do not tell them apart."""
    readers = [_reads(network, step, x) for step in network.readers[x]]
    lows, highs = zip(*readers) if readers and x not in network.graph.outputs else zip(EVERYTHING)
    low, high = network.producers[x].bounds if x in network.producers else EVERYTHING
    return min(max(low, min(lows)), 0), max(min(high, max(highs)), 0)


def _reads(network: Network, step: Step, x: Value) -> Interval:
    gates = [network.producers[y] for y in step.inputs if y in network.producers] if step.role is Role.PRODUCT else []
    if any(gate.reads == READS["sigmoid"] and gate.inputs == [x] for gate in gates):
        return READS["swish"]
    return step.bounds if step.role is Role.CLAMP else step.reads


def channel_limits(peaks: Peaks, useful: Interval) -> np.ndarray:
    """[negative or positive, channel]: the sizes that each channel would be given if it had a range of its own."""
    limits = least_error_limit(np.swapaxes(peaks.sizes, 1, 2), peaks)
    # A channel of which few values were seen may be quiet by chance, so it gets nearly what the median one has.
    doubt = min(1, np.sqrt(TOO_FEW_VALUES / (peaks.values_per_peak * peaks.sizes.shape[1])))
    return np.minimum(np.maximum(limits, doubt * np.median(limits, 1, keepdims=True)), _sizes(useful))


def tensor_limits(peaks: Peaks, useful: Interval, factors: np.ndarray) -> np.ndarray:
    """The negative and the positive size for a whole tensor, whose channels are multiplied by `factors`."""
    most = _sizes(useful) * factors
    sizes = np.minimum(peaks.sizes * factors, most[:, None]).reshape(2, -1)
    return np.minimum(least_error_limit(sizes, peaks), most.max(1))


def _sizes(interval: Interval) -> np.ndarray:
    return np.abs(interval)[:, None]


def grid_for(limits: np.ndarray) -> Quantization:
    """int8 that span a negative and a positive size."""
    below, above = map(float, limits)
    if below + above < LEAST_RANGE:  # the samples left it at zero
        below = above = 1
    steps_below = min(max(round(STEPS * below / (below + above)), below > 0), STEPS - (above > 0))
    return Quantization((below + above) / STEPS, steps_below - 128)
