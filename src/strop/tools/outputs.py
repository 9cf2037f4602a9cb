"""Between a tensor's stored values and the real numbers that they stand for."""

from __future__ import annotations

import numpy as np

from strop.ir import Quantization
from strop.runtime.binding import Spec


def real_values(array: np.ndarray, quantization: Quantization | None) -> np.ndarray:
    """The numbers that a per-tensor quantised array stands for; any other array as it is."""
    if quantization and quantization.per_tensor and array.dtype.kind in "iu":
        return (array - quantization.zero_point.flat[0]) * float(quantization.scale.flat[0])
    return array


def stored_values(real: np.ndarray, spec: Spec) -> np.ndarray:
    """Real numbers in the tensor's type: the inverse of `real_values`."""
    if spec.dtype.kind not in "iu":
        return real.astype(spec.dtype)
    if spec.quantization:
        real = real / spec.quantization.scale.flat[0] + spec.quantization.zero_point.flat[0]
    return np.clip(np.round(real), np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max).astype(spec.dtype)
