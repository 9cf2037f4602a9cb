"""`Transcriber`: Whisper over a recording, window by window, with its rules for silence and for trying again."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from strop.errors import InputError, ModelError
from strop.generation.beams import search_for
from strop.generation.engine import Cache
from strop.generation.folder import DecoderFolder, is_speech_model
from strop.generation.hub import locate
from strop.generation.opening import open_model
from strop.generation.sampling import Sampler, Sampling, log_total
from strop.generation.search import Search, SingleSearch, Task
from strop.speech.audio import Audio, Recording
from strop.speech.features import FRAMES_PER_SECOND, WINDOW, Spectrogram, front_end
from strop.speech.transcript import Segment, Transcript
from strop.speech.vocabulary import Vocabulary

TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)  # tried in turn, while a window's text loops or is unlikely
LOOPING = 2.4  # the ratio by which a text must compress to count as a loop
UNLIKELY = -1.0  # a mean log-probability
SILENT = 0.6  # a probability of no speech, above which an unlikely text is dropped


@dataclass(frozen=True)
class _Request:
    """`before` are the decoder's tokens up to its start token, and `task` those after it."""

    before: list[int]
    task: list[int]
    beams: int | None
    timestamps: bool
    temperatures: Sequence[float]


class _Heard(NamedTuple):
    """A window's tokens, and the measures of them that a `Segment` has."""

    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > SILENT and self.avg_logprob < UNLIKELY

    @property
    def is_doubtful(self) -> bool:
        return not self.is_silence and (self.compression_ratio > LOOPING or self.avg_logprob < UNLIKELY)


class _Copies(NamedTuple):
    """The caches of a window's attempts, which share the encoder's pass."""

    cache: Cache

    def start(self, prompt: Sequence[int]) -> Cache:
        copy = self.cache.copy()
        copy.rewind(min(copy.length, len(prompt) - 1))
        return copy

    def keep(self, tokens: Sequence[int], cache: Cache) -> None:
        pass


class _ScoredSearch(SingleSearch):
    """Its score is the mean log-probability of its tokens, among those that the rules allow, as Whisper takes it."""

    _total = 0.0

    def _choose(self, logits: np.ndarray) -> None:
        count = len(self.tokens)
        super()._choose(logits)
        token = self.tokens[count] if len(self.tokens) > count else next(iter(self.task.ends))
        self._total += float(logits[0, token] - log_total(logits[0]))
        self.score = self._total / (count + 1)


class Transcriber:
    """Load it once for many recordings, from many threads if need be.

    model: a Whisper, by its name on the Hugging Face hub or its folder.
    bits: 8 or 4, to quantise the weights.
    options: those of `strop.load`.
    """

    def __init__(self, model: str | os.PathLike[str], bits: int | None = None, **options: Any) -> None:
        if not is_speech_model(path := locate(model)):
            raise ModelError(f"{model} is not the folder of a Whisper model, with its config.json")
        self._model = open_model(path, bits, options)
        self.engine = self._model.engine
        self._vocabulary = Vocabulary(self._model, DecoderFolder(path).generation)
        self._front_end = front_end(self.engine.encoder.inputs[0].shape[0], options)

    def transcribe(
        self,
        path: Audio | Recording,
        *,
        language: str | None = None,
        beams: int | None = None,
        translate: bool = False,
        prompt: str | None = None,
        timestamps: bool = True,
        retry: bool = True,
        progress: Callable[[float, float | None], None] = lambda done, total: None,
    ) -> Transcript:
        """The text of a recording: a path, a file, its bytes, or an array of samples at 16 kHz.

        language: a code such as "de". By default it is detected in the first 30 seconds.
        translate: whether to write English, whatever is spoken.
        prompt: text that the model takes for what was said before, such as the spelling of names.
        timestamps: if false, each window of 30 seconds is one segment.
        retry: whether to sample a window again if its text loops or is unlikely.
        progress: called with the seconds that are done and their total, which is `None` until it is known.
        """
        vocabulary = self._vocabulary
        Sampling(beams=beams)  # refuses a bad number now, and not at the first segment
        language = vocabulary.checked_language(language, translate)
        before = [*self._previous(prompt), vocabulary.start]
        recording = path if isinstance(path, Recording) else Recording(path)
        spectrogram = Spectrogram(self._front_end, recording, lambda: progress(0, None))
        first = None
        if language is None:
            first = self.engine.encode(spectrogram.window(0))
            language = vocabulary.likeliest_language(self.engine.run([(first.copy(), [vocabulary.start])])[0])
        task = vocabulary.task(language, bool(translate), timestamps)
        request = _Request(before, task, beams, timestamps, TEMPERATURES if retry else TEMPERATURES[:1])
        return Transcript(self._segments(spectrogram, first, request, progress), language, spectrogram.seconds)

    def _previous(self, prompt: str | None) -> list[int]:
        if not prompt:
            return []
        if not isinstance(prompt, str):
            raise InputError(f"prompt must be a text, not {type(prompt).__name__}")
        most = self.engine.context_length // 2 - 1
        tokens = self._model.tokenizer.encode(f" {prompt.strip()}", framed=False, limit=most)
        return [self._vocabulary.previous, *[token for token in tokens if token < self._vocabulary.end][-most:]]

    def _segments(
        self, spectrogram: Spectrogram, cache: Cache | None, request: _Request, progress: Callable[..., None]
    ) -> Iterator[Segment]:
        """`cache` has the encoder's pass over the first window, if that has been made."""
        start = 0
        while start < spectrogram.length:
            progress(start / FRAMES_PER_SECOND, spectrogram.seconds)
            heard = self._hear(cache or self.engine.encode(spectrogram.window(start)), request)
            cache, length = None, min(WINDOW, spectrogram.length - start)
            spans, step = ([], length) if heard.is_silence else self._vocabulary.spans(heard.tokens, length)
            for span in spans:
                times = [min((start + frame) / FRAMES_PER_SECOND, spectrogram.seconds) for frame in span[:2]]
                if (text := self._text(span.tokens)).strip():
                    yield Segment(times[0], times[1], text, span.tokens, *heard[1:])
            start += step
        progress(spectrogram.seconds, spectrogram.seconds)

    def _hear(self, cache: Cache, request: _Request) -> _Heard:
        logits = self.engine.run([(cache, request.before)])[0]
        no_speech = float(np.exp(logits[self._vocabulary.no_speech] - log_total(logits)))
        for temperature in request.temperatures:
            search = self._search(cache, request, temperature)
            while search.reason is None:
                search.advance(self.engine.run(search.rows()))
            text = self._text(search.tokens).strip().encode()
            compression = len(text) / len(zlib.compress(text))
            heard = _Heard(search.tokens, temperature, search.score or 0, compression, no_speech)
            if not heard.is_doubtful:
                break
        return heard

    def _search(self, cache: Cache, request: _Request, temperature: float) -> Search:
        prompt, ends, config = request.before + request.task, [self._vocabulary.end], self._model.config
        most = self.engine.context_length - len(prompt)
        rules = config.rules(prompt, most, ends)
        if request.timestamps:
            rules.append(self._vocabulary.timestamp_rule)
        sampling = Sampling(temperature=temperature, seed=0) if temperature else Sampling(beams=request.beams)
        task = Task(prompt, Sampler(sampling, prompt, rules), ends, most)
        return search_for(task, _Copies(cache), config) if sampling.has_beams else _ScoredSearch(task, _Copies(cache))

    def _text(self, tokens: list[int]) -> str:
        return self._model.tokenizer.decode([token for token in tokens if token < self._vocabulary.end])
