"""Whisper's log-mel spectrogram, computed by generated code, for a recording of any length in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.signal import frames
from strop.operators.tracing import trace
from strop.runtime.model import Model, load
from strop.speech.audio import RATE, Recording

FRAME, HOP = 400, 160  # samples in a frame, and between frames
WINDOW = 3000  # frames that the encoder takes: 30 seconds
FRAMES_PER_SECOND = RATE // HOP
BLOCK = 500  # frames that are computed at a time
BLOCK_SAMPLES = (BLOCK - 1) * HOP + FRAME
RANGE = 8  # powers of ten below the recording's peak that are told apart
MOST_KEPT = 4 * WINDOW  # frames; a longer recording is decoded a second time instead


def mel_filters(count: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz; [bins, count]."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, RATE / 2, FRAME // 2 + 1)[:, None]
    slopes = np.minimum((hertz - left) / (centre - left), (right - hertz) / (right - centre))
    return (np.maximum(slopes, 0) * 2 / (right - left)).astype(np.float32)


def front_end(count: int, options: dict[str, Any]) -> Model:
    """From a block's samples to the decimal logarithms of its power in `count` bands, [BLOCK, count]."""
    places = np.arange(FRAME)[:, None]
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * places / FRAME)
    angles = 2 * np.pi * places * np.arange(FRAME // 2 + 1) / FRAME

    def log_mel(samples: Value) -> Value:
        framed = frames(samples, FRAME, HOP)
        real, imaginary = (framed @ p.constant((hann * wave(angles)).astype(np.float32)) for wave in (np.cos, np.sin))
        power = (real * real + imaginary * imaginary) @ p.constant(mel_filters(count))
        return p.log(p.maximum(power, 1e-10)) / math.log(10)

    # Always in 32 bits, since quiet bands matter. Its constants are nobody's weights, so the cache may keep them.
    kept = {name: options[name] for name in ("threads", "target", "device", "compile") if name in options}
    return load(trace(log_mel, ((BLOCK_SAMPLES,), np.float32)), cache=options.get("cache") is not False, **kept)


class Spectrogram:
    """Every value depends on the recording's peak, so making it reads the recording through, calling `on_block`."""

    def __init__(self, model: Model, recording: Recording, on_block: Callable[[], None]) -> None:
        self._model, self._recording = model, recording
        self.samples, self._peak = 0, -math.inf
        kept: list[np.ndarray] = []
        for block in self._blocks():
            self._peak = max(self._peak, float(block.max()))
            kept = [*kept, block] if self.samples <= MOST_KEPT * HOP else []
            on_block()
        self._later = iter(kept) if self.samples <= MOST_KEPT * HOP else self._blocks()
        self.length, self.seconds = max(self.samples // HOP, 1), self.samples / RATE
        self._start, self._held = 0, np.empty((0, model.outputs[0].shape[1]), np.float32)

    def window(self, start: int) -> np.ndarray:
        """The encoder's input from frame `start` on, [bands, WINDOW]. Starts must rise, by at most a window."""
        parts = [self._held[start - self._start :]]
        while sum(map(len, parts)) < WINDOW and (block := next(self._later, None)) is not None:
            parts.append((np.maximum(block, self._peak - RANGE) + 4) / 4)
        self._start, self._held = start, np.concatenate(parts)
        window = np.zeros((self._held.shape[1], WINDOW), np.float32)
        window[:, : len(self._held)] = self._held[:WINDOW].T
        return window

    def _blocks(self) -> Iterator[np.ndarray]:
        """Frames are centred on every `HOP` samples, with the recording mirrored at its ends."""
        margin, is_first = FRAME // 2, True
        pending = np.empty(0, np.float32)
        for samples in self._padded():
            pending = np.concatenate([pending, samples]) if pending.size else samples
            if is_first and pending.size > margin:
                pending, is_first = np.concatenate([pending[margin:0:-1], pending]), False
            while pending.size >= BLOCK_SAMPLES + FRAME:
                yield self._model.run(pending[:BLOCK_SAMPLES])[0]
                pending = pending[BLOCK * HOP :]
        count = (pending.size - margin) // HOP
        pending = np.concatenate([pending, pending[-2 : -margin - 2 : -1], np.zeros(BLOCK_SAMPLES, np.float32)])
        for start in range(0, count, BLOCK):
            yield self._model.run(pending[start * HOP :][:BLOCK_SAMPLES])[0][: count - start]

    def _padded(self) -> Iterator[np.ndarray]:
        """The recording's samples, and then silence if they do not fill one window."""
        count = 0
        for samples in self._recording.blocks():
            count += samples.size
            self.samples = max(self.samples, count)
            yield samples
        if count < WINDOW * HOP:
            yield np.zeros(WINDOW * HOP - count, np.float32)
