"""WAV files as model inputs. The standard library's `wave` reads neither float nor extensible files."""

from __future__ import annotations

import struct
import warnings
from pathlib import Path

import numpy as np

from strop.errors import InputError
from strop.ir import Expr
from strop.runtime.binding import Spec

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
USUAL_RATE = 16000


def read_wav(path: Path, rate: int = USUAL_RATE) -> np.ndarray:
    """Mono float32 samples from -1 to 1, resampled to `rate`."""
    chunks = _chunks(path.read_bytes())
    if len(chunks.get(b"fmt ", b"")) < 16 or b"data" not in chunks:
        raise InputError(f"{path} is not a whole WAV file")
    encoding, channels, file_rate, _, _, bits = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
    if encoding == EXTENSIBLE:
        encoding = int.from_bytes(chunks[b"fmt "][24:26], "little")
    if bits not in {PCM: (8, 16, 24, 32), FLOAT: (32, 64)}.get(encoding, ()) or not channels or file_rate < 1000:
        raise InputError(
            f"{path}: strop reads PCM and float WAV files, not format {encoding} at {bits} bits, {file_rate} Hz"
        )
    width = bits // 8
    frames = len(chunks[b"data"]) // (width * channels)
    if not frames:
        raise InputError(f"{path} holds no samples")
    raw = np.frombuffer(chunks[b"data"], np.uint8, frames * channels * width).reshape(-1, width)
    if encoding == FLOAT:
        samples = raw.view(f"<f{width}")
    else:
        samples = (raw - 128.0) / 128 if bits == 8 else np.pad(raw, [(0, 0), (4 - width, 0)]).view("<i4") / 2**31
    mono = samples.reshape(frames, channels).mean(axis=1)
    if file_rate != rate:
        count = max(1, round(frames * rate / file_rate))
        mono = np.fft.irfft(np.fft.rfft(mono, norm="forward"), count, norm="forward")
    return mono.astype(np.float32)


def read_audio(path: Path, spec: Spec, rate: int = USUAL_RATE) -> np.ndarray:
    """The recording in the input's shape: padded with silence, or cut with a warning, where the length is fixed."""
    long_axes = [axis for axis, dim in enumerate(spec.shape) if dim != 1]
    fixed = [axis for axis in long_axes if not isinstance(spec.shape[axis], Expr)]
    if not long_axes or len(fixed) > 1 or (spec.dtype.kind != "f" and spec.dtype != np.int16):
        raise InputError(f"{path} is a recording, but input {spec.name!r} is {spec.type}: pass its features as .npy")
    samples, time = read_wav(path, rate), (fixed or long_axes)[-1]
    length = int(spec.shape[time]) if fixed else samples.size
    if samples.size > length:
        warnings.warn(f"{path}: the model takes only the first {length} of {samples.size} samples", stacklevel=2)
    samples = np.pad(samples[:length], (0, max(0, length - samples.size)))
    if spec.dtype == np.int16:
        samples = np.clip(np.round(samples * 32768), -32768, 32767)
    return samples.astype(spec.dtype).reshape([length if axis == time else 1 for axis in range(len(spec.shape))])


def _chunks(data: bytes) -> dict[bytes, bytes]:
    chunks: dict[bytes, bytes] = {}
    position = 12
    while position + 8 <= len(data) and b"data" not in chunks:
        name, size = struct.unpack_from("<4sI", data, position)
        chunks[name] = data[position + 8 : position + 8 + size]
        position += 8 + size + size % 2
    return chunks
