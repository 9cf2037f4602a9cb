"""`Transcript`: timed segments as they are ready, and the formats in which they are written."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from strop.errors import StropError


class Segment(NamedTuple):
    """Times are in seconds. `tokens` include timestamps; the last four are of the window that it was heard in."""

    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcript:
    """Iterate over it for each segment as it is ready, or read `segments` or `text` for them all."""

    def __init__(self, segments: Iterator[Segment], language: str, duration: float) -> None:
        self.language, self.duration = language, duration
        self._coming, self._ready, self._is_interrupted = segments, list[Segment](), False

    def __iter__(self) -> Iterator[Segment]:
        place = 0
        while place < len(self._ready) or self._fetch():
            yield self._ready[place]
            place += 1

    def _fetch(self) -> bool:
        if self._is_interrupted:
            raise StropError(f"the transcript was interrupted after {len(self._ready)} segments; ask for it again")
        self._is_interrupted = True  # which stays if anything is raised
        if segment := next(self._coming, None):
            self._ready.append(segment)
        self._is_interrupted = False
        return segment is not None

    @property
    def segments(self) -> list[Segment]:
        return list(self)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self).strip()

    def __str__(self) -> str:
        return self.text


def as_text(segments: Iterable[Segment]) -> Iterator[str]:
    for segment in segments:
        yield f"{_line(segment)}\n"


def as_srt(segments: Iterable[Segment]) -> Iterator[str]:
    for number, segment in enumerate(segments, 1):
        yield f"{number}\n{_times(segment).replace('.', ',')}\n{_line(segment).replace('-->', '->')}\n\n"


def as_vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for segment in segments:
        yield f"{_times(segment)}\n{html.escape(_line(segment), quote=False)}\n\n"


FORMATS: dict[str, Callable[[Iterable[Segment]], Iterator[str]]] = {"text": as_text, "srt": as_srt, "vtt": as_vtt}


def described(transcript: Transcript) -> dict[str, object]:
    """The whole transcript, for JSON."""
    segments = [{"id": i, **segment._asdict()} for i, segment in enumerate(transcript)]
    return {
        "text": transcript.text,
        "language": transcript.language,
        "duration": transcript.duration,
        "segments": segments,
    }


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment) -> str:
    return f"{_clock(segment.start)} --> {_clock(segment.end)}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
