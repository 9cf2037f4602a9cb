"""Recordings as files bring them, their spectrogram against SciPy's transform, and Whisper's timestamps."""

import io
import wave
from types import SimpleNamespace

import av
import numpy as np
import pytest
from commands import strop as command
from scipy import signal

import strop
from strop.speech import Segment, Transcript
from strop.speech.audio import RATE, Recording
from strop.speech.features import WINDOW, Spectrogram, front_end, mel_filters
from strop.speech.transcript import FORMATS
from strop.speech.vocabulary import Vocabulary


def wav(samples, rate=RATE):
    with io.BytesIO() as content:
        with wave.open(content, "wb") as file:
            file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
            file.writeframes(np.int16(samples * 32767).tobytes())
        return content.getvalue()


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def encoded(samples, rate, form):
    with io.BytesIO() as content:
        with av.open(content, "w", form) as file:
            stream = file.add_stream(form, rate, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.int16(samples * 32767)[None], "s16", "mono")
            frame.rate = rate
            file.mux([*stream.encode(frame), *stream.encode(None)])
        return content.getvalue()


FORMS = {
    "plain": wav(tone(RATE)[:, None]),
    "stereo": wav(np.tile(tone(44100), (2, 1)).T, 44100),
    "flac": encoded(tone(8000), 8000, "flac"),
    "latin-1 title": wav(tone(RATE)[:, None]) + b"LIST\x12\0\0\0INFOINAM\6\0\0\0caf\xe9\0\0",
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_any_form_of_a_recording_gives_its_samples(content, tmp_path):
    (tmp_path / "tape: 1.bin").write_bytes(content)
    for recording in map(Recording, [content, io.BytesIO(content), tmp_path / "tape: 1.bin"]):
        for _ in range(2):
            np.testing.assert_allclose(np.concatenate(list(recording.blocks()))[50:-50], tone(RATE)[50:-50], atol=2e-3)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"some words\n" * 100, "not audio"),
        (wav(np.zeros((0, 1))), "no sound"),
        (wav(np.zeros((9, 1)))[:30], "damaged"),
        (b"ffconcat version 1.0\nfile other.wav\n", "not audio"),
    ],
    ids=["missing", "empty", "text", "no-samples", "cut", "playlist"],
)
def test_a_bad_recording_is_refused_before_the_model_loads(content, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav(tone(RATE)[:, None]))
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    outcome = command("transcribe", "missing", "a.wav")
    assert outcome.status == 2 and "a.wav" in outcome.err and problem in outcome.err


def test_the_caller_may_close_a_file_before_it_is_read(tmp_path):
    (tmp_path / "a.wav").write_bytes(content := wav(tone(RATE)[:, None]))
    with open(tmp_path / "a.wav", "rb") as on_disk, io.BytesIO(content) as in_memory:
        recordings = [Recording(on_disk), Recording(in_memory)]
    for recording in recordings:
        np.testing.assert_allclose(np.concatenate(list(recording.blocks())), tone(RATE), atol=1e-4)
    with open(tmp_path / "a.wav") as text, pytest.raises(strop.InputError, match="binary file"):
        Recording(text)


def test_a_language_may_be_given_as_a_tag():
    names = {"<|startoftranscript|>": 1, "<|translate|>": 4}
    library = SimpleNamespace(token_to_id=lambda name: names.get(name, 9), id_to_token={2: "<|en|>", 3: "<|pt|>"}.get)
    vocabulary = Vocabulary(SimpleNamespace(tokenizer=SimpleNamespace(library=library)), {"is_multilingual": True})
    assert [vocabulary.checked_language(tag, False) for tag in ("pt-BR", "EN", "en_US", "")] == ["pt", "en", "en", None]
    with pytest.raises(strop.InputError, match="one of en, pt"):
        vocabulary.checked_language("xx", False)


def test_mp3_files_may_be_joined_and_padded():
    content = encoded(tone(44100), 44100, "mp3") + encoded(tone(22050), 22050, "mp3") + bytes(3000)
    assert sum(block.size for block in Recording(content).blocks()) == pytest.approx(2 * RATE, rel=0.1)


def test_damage_within_a_recording_is_not_passed_over():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 3 * RATE)
    mp3, flac = (encoded(noise, RATE, form) for form in ("mp3", "flac"))
    with pytest.raises(strop.InputError, match="damaged"):
        list(Recording(mp3[:3000] + b"\x55" * 3000 + mp3[6000:]).blocks())
    with pytest.warns(match="gap"):
        list(Recording(flac[:30000] + flac[60000:]).blocks())


@pytest.mark.parametrize("count", [1, 150, 480_000, 480_161, 560_050, 2_000_123])
def test_the_spectrogram_is_whispers(count, tmp_path):
    rng = np.random.default_rng(count)
    samples = signal.chirp(np.arange(count), 0.01, count, 0.4) * np.linspace(1e-3, 0.9, count)
    samples = np.int16((samples + rng.standard_normal(count) * 1e-3) * 32767) / 32768
    padded = np.pad(np.pad(samples, (0, max(480_000 - count, 0))), 200, "reflect")
    framed = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    power = np.abs(np.fft.rfft(framed * signal.get_window("hann", 400))) ** 2
    wanted = np.log10(np.maximum(power @ mel_filters(80), 1e-10))
    wanted = np.pad((np.maximum(wanted, wanted.max() - 8) + 4) / 4, [(0, WINDOW), (0, 0)])
    for audio in (samples, wav(samples[:, None] * 32768 / 32767 + 1e-9 * np.sign(samples[:, None]))):
        spectrogram = Spectrogram(front_end(80, {"threads": 1}), Recording(audio), lambda: None)
        assert spectrogram.seconds == count / RATE
        for start in range(0, spectrogram.length, 2345):
            np.testing.assert_allclose(spectrogram.window(start), wanted[start : start + WINDOW].T, atol=1e-3)


@pytest.mark.parametrize(
    ("tokens", "times", "step"),
    [
        ([100, 1, 150, 150, 2, 190], [(0, 100), (100, 180)], 3000),
        ([100, 1, 150, 160, 2], [(0, 100)], 100),
        ([110, 1, 150], [(0, 100)], 3000),
        ([1, 2], [(0, 3000)], 3000),
    ],
)
def test_the_next_window_starts_where_the_last_whole_segment_ends(tokens, times, step):
    library = SimpleNamespace(token_to_id=lambda name: 99 if name == "<|notimestamps|>" else 90)
    spans, found = Vocabulary(SimpleNamespace(tokenizer=SimpleNamespace(library=library)), {}).spans(tokens, 3000)
    assert ([span[:2] for span in spans], found) == (times, step)


def test_subtitles_keep_text_as_text():
    segments = [Segment(59.9996, 3723.5, " a <b>\n\nc --> d", [], 0, 0, 0, 0)]
    assert "".join(FORMATS["srt"](segments)) == "1\n00:01:00,000 --> 01:02:03,500\na <b> c -> d\n\n"
    assert "".join(FORMATS["vtt"](segments)) == "WEBVTT\n\n00:01:00.000 --> 01:02:03.500\na &lt;b&gt; c --&gt; d\n\n"


def test_an_interrupted_transcript_says_so():
    transcript = Transcript((1 / 0 for _ in "a"), "en", 1)
    with pytest.raises(ZeroDivisionError):
        list(transcript)
    with pytest.raises(strop.StropError, match="interrupted"):
        str(transcript)
