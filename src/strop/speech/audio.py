"""A recording's samples, in mono at 16 kHz. PyAV decodes and resamples them."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
import re
import warnings
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from strop import limits
from strop.errors import InputError, StropError

RATE = 16000
LONGEST_GAP = 0.25  # seconds between frames that pass without a word
NOT_SOUND = re.compile(rb"ID3|TAG|\A\0{32}")  # tags and padding, which MP3 files have between and after their frames
Audio = str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray


class Recording:
    """It can be read more than once. It has its own hold on a file, which the caller may close or delete meanwhile."""

    def __init__(self, audio: Audio) -> None:
        self.name = os.fspath(audio) if isinstance(audio, str | os.PathLike) else "the recording"
        self._source: Any = audio
        if isinstance(audio, np.ndarray):
            if audio.ndim != 1 or audio.dtype.kind != "f" or not np.isfinite(audio).all():
                raise InputError(f"samples must be a vector of finite floats at {RATE} Hz, from -1 to 1")
            return
        try:
            self._source = _own_file(audio)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.name}: {getattr(error, 'strerror', error)}") from None
        weakref.finalize(self, self._source.close)

    def blocks(self) -> Iterator[np.ndarray]:
        """The samples from the start, a few at a time."""
        count = 0
        for block in [self._source] if isinstance(self._source, np.ndarray) else self._decoded():
            count += block.size
            if count > limits.max_audio_seconds * RATE:
                raise InputError(f"{self.name} is longer than limits.max_audio_seconds, {limits.max_audio_seconds}")
            yield block.astype(np.float32, copy=False)
        if not count:
            raise InputError(f"{self.name} has no sound in it")

    def _decoded(self) -> Iterator[np.ndarray]:
        try:
            import av
        except ImportError:
            raise StropError("reading audio needs av: install strop's `transcribe` extra") from None
        if not self._source.seek(0, os.SEEK_END):
            raise InputError(f"{self.name} is empty")
        self._source.seek(0)
        try:
            # A playlist must not make the library open other files or addresses.
            with av.open(self._source, "r", options={"protocol_whitelist": "none"}) as file:
                if not file.streams.audio:
                    raise InputError(f"{self.name} has no audio track")
                for _, frames in itertools.groupby(self._frames(file), _form):  # joined files may differ in form
                    resampler = av.AudioResampler("s16", "mono", RATE, frame_size=RATE)  # 16 bits, as Whisper reads
                    for frame in itertools.chain(frames, [None]):
                        yield from map(_samples, resampler.resample(frame))
        except (av.FFmpegError, OSError, ValueError) as error:
            raise InputError(f"{self.name} is damaged, or is not audio: {getattr(error, 'strerror', error)}") from None

    def _frames(self, file: Any) -> Iterator[Any]:
        import av

        expected = math.inf
        for packet in file.demux(audio=0):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if not NOT_SOUND.search(bytes(packet)):
                    raise
                frames, expected = [], math.inf
            for frame in frames:
                if frame.time is not None:
                    if frame.time > expected + LONGEST_GAP:
                        message = f"{self.name} has a gap, so later times are early; it may be damaged"
                        warnings.warn(message, stacklevel=1)
                    expected = frame.time + frame.samples / frame.sample_rate
                frame.pts = None
                yield frame


def _own_file(audio: Any) -> IO[bytes]:
    """A file that can seek, and that nobody else closes. What is not on the disk is read whole."""
    if isinstance(audio, bytes | bytearray | memoryview):
        return io.BytesIO(audio)
    if isinstance(audio, str | os.PathLike):
        if (file := open(audio, "rb")).seekable():  # noqa: SIM115
            return file
        with file:
            return io.BytesIO(file.read())
    if not hasattr(audio, "read") or isinstance(audio, io.TextIOBase):
        raise InputError(f"audio must be a path, a binary file, its bytes or an array, not {type(audio).__name__}")
    if hasattr(audio, "seekable") and audio.seekable():
        audio.seek(0)
        if again := _opened_again(audio):
            return again
    return io.BytesIO(audio.read())


def _opened_again(file: Any) -> IO[bytes] | None:
    """The same file on the disk, if its name still leads there."""
    if isinstance(getattr(file, "raw", file), io.FileIO) and not isinstance(file.name, int):
        file.flush()
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(file.name), os.fstat(file.fileno())):
                return open(file.name, "rb")
    return None


def _form(frame: Any) -> tuple[Any, ...]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _samples(frame: Any) -> np.ndarray:
    return frame.to_ndarray()[0] / np.float32(32768)
