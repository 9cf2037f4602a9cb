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
RATES = range(1000, 768_001)
BLOCK_SECONDS = 8


def read_wav(path: str | Path, rate: int = USUAL_RATE) -> np.ndarray:
    """Mono float32 samples from -1 to 1, resampled to `rate`."""
    chunks = _chunks(Path(path).read_bytes())
    if len(chunks.get(b"fmt ", b"")) < 16 or b"data" not in chunks:
        raise InputError(f"{path}: not a whole WAV file")
    encoding, channels, file_rate, _, _, bits = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
    if encoding == EXTENSIBLE:
        encoding = int.from_bytes(chunks[b"fmt "][24:26], "little")
    if bits not in {PCM: (8, 16, 24, 32), FLOAT: (32, 64)}.get(encoding, ()) or not channels or file_rate not in RATES:
        raise InputError(
            f"{path}: strop reads PCM and float WAV files, not format {encoding} at {bits} bits, {file_rate} Hz"
        )
    width = bits // 8
    frames = len(chunks[b"data"]) // (width * channels)
    if not frames:
        raise InputError(f"{path}: it holds no samples")
    raw = np.frombuffer(chunks[b"data"], np.uint8, frames * channels * width).reshape(frames, channels, width)
    mono = _mono(raw, encoding)
    return mono if file_rate == rate else _resample(mono, file_rate, rate)


def read_audio(path: Path, spec: Spec, rate: int = USUAL_RATE) -> np.ndarray:
    """The recording in the input's shape: padded with silence, or cut with a warning, where the length is fixed."""
    long_axes = [axis for axis, dim in enumerate(spec.shape) if dim != 1]
    fixed = [axis for axis in long_axes if not isinstance(spec.shape[axis], Expr)]
    # Beside a fixed size, an open axis that is not the batch counts frames of features, or pixels.
    framed = len(long_axes) > 3 or (fixed and set(long_axes) - {0, fixed[0]})
    if not long_axes or len(fixed) > 1 or framed or (spec.dtype.kind != "f" and spec.dtype != np.int16):
        raise InputError(f"{path}: input {spec.name!r} is {spec.type}, which is no waveform: pass its features as .npy")
    samples, time = read_wav(path, rate), (fixed or long_axes)[-1]
    length = int(spec.shape[time]) if fixed else samples.size
    if samples.size > length:
        warnings.warn(f"{path}: the model takes only the first {length} of {samples.size} samples", stacklevel=2)
    samples = np.pad(samples[:length], (0, max(0, length - samples.size)))
    if spec.dtype == np.int16:
        samples = np.clip(np.round(samples * 32768), -32768, 32767)
    return samples.astype(spec.dtype).reshape([length if axis == time else 1 for axis in range(len(spec.shape))])


def _chunks(data: bytes) -> dict[bytes, memoryview]:
    chunks: dict[bytes, memoryview] = {}
    position = 12
    while position + 8 <= len(data) and b"data" not in chunks:
        name, size = struct.unpack_from("<4sI", data, position)
        if name == b"data" and not size:  # a recorder that was cut off has not written the length
            size = len(data)
        chunks[name] = memoryview(data)[position + 8 : position + 8 + size]
        position += 8 + size + size % 2
    return chunks


def _mono(raw: np.ndarray, encoding: int) -> np.ndarray:
    """Float samples averaged over the channels, from bytes of [frame, channel, byte]."""
    width = raw.shape[-1]
    if width == 3:  # NumPy has no 24-bit integers
        return _mono(np.pad(raw, [(0, 0), (0, 0), (1, 0)]), encoding)
    kind = "f" if encoding == FLOAT else "u" if width == 1 else "i"
    mono = raw.view(f"<{kind}{width}").mean(axis=(1, 2), dtype=np.float32)
    if kind == "f":
        return mono
    scaled = mono / 2 ** (8 * width - 1)
    return scaled - 1 if kind == "u" else scaled


def _resample(samples: np.ndarray, old_rate: int, rate: int) -> np.ndarray:
    """Resample by FFT, in blocks with a second's margin: one transform of a long recording would take gigabytes."""
    window = np.arange(-old_rate, (BLOCK_SECONDS + 1) * old_rate)
    blocks = []
    for start in range(0, samples.size, BLOCK_SECONDS * old_rate):
        spectrum = np.fft.rfft(samples[(start + window) % samples.size], norm="forward")
        blocks.append(np.fft.irfft(spectrum, (BLOCK_SECONDS + 2) * rate, norm="forward")[rate:-rate])
    return np.concatenate(blocks)[: max(1, round(samples.size * rate / old_rate))]
