"""Whisper, T5 and BART from sound or text to text, against transformers. Piper and eSpeak speak the recordings.

STROP_LONG=1 adds the larger models, makes the long recording five minutes, and measures the memory of an hour.
"""

import os
import subprocess
import sys
import wave

import numpy as np
import pytest
import torch
import transformers
from commands import strop as command
from support.speech import PASSAGES, long_recording

import strop
from strop.generation.hub import locate
from strop.speech.audio import RATE, Recording

LONG = bool(os.environ.get("STROP_LONG"))
TINY = "openai/whisper-tiny"
WHISPERS = [TINY, "openai/whisper-small"] if LONG else [TINY]
TRANSLATORS = ["google-t5/t5-small", "facebook/bart-large-cnn"] if LONG else ["google-t5/t5-small"]


def spoken(path, text, voice="en-us"):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, text], check=True)
    return np.concatenate(list(Recording(path).blocks()))


@pytest.fixture(scope="module")
def speech():
    return np.concatenate(list(Recording(long_recording(5)).blocks()))


@pytest.fixture(scope="module", params=WHISPERS)
def whispers(request):
    ours = strop.Transcriber(request.param, threads=1)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(request.param)
    extractor = transformers.WhisperFeatureExtractor()

    def their_segments(samples, **options):
        whole = {"truncation": False, "padding": "longest"} if samples.size > 30 * RATE else {}
        features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        return theirs.generate(features, return_segments=True, **options)["segments"][0]

    return ours, their_segments


def text_tokens(tokens):
    return [int(token) for token in tokens if token < 50257]


@pytest.mark.parametrize("beams", [1, 5])
def test_a_short_recording_gives_the_same_tokens(beams, whispers, speech):
    ours, their_segments = whispers
    (wanted,) = their_segments(speech[: 9 * RATE], num_beams=beams)
    result = ours.transcribe(speech[: 9 * RATE], beams=beams, timestamps=False, retry=False)
    assert (result.language, result.segments[0].tokens) == ("en", text_tokens(wanted["tokens"]))


@pytest.mark.parametrize("beams", [1, 5] if LONG else [1])
def test_a_long_recording_gives_the_same_segments(beams, whispers, speech):
    (ours, their_segments), samples = whispers, speech if LONG else speech[: 70 * RATE + 77]
    wanted = their_segments(samples, num_beams=beams, return_timestamps=True, language="en")
    found = ours.transcribe(samples, beams=beams, retry=False).segments
    assert [text_tokens(each.tokens) for each in found] == [text_tokens(each["tokens"]) for each in wanted]
    times = np.minimum([(float(each["start"]), float(each["end"])) for each in wanted], samples.size / RATE)
    np.testing.assert_allclose([each[:2] for each in found], times, atol=0.011)


def test_another_language_is_detected_and_translated(whispers, tmp_path):
    ours, their_segments = whispers
    samples = spoken(tmp_path / "a.wav", "Guten Morgen, meine Damen und Herren. Das Wetter ist heute sehr schön.", "de")
    (wanted,) = their_segments(samples, task="translate")
    result = ours.transcribe(tmp_path / "a.wav", translate=True, timestamps=False, retry=False)
    assert (result.language, result.segments[0].tokens) == ("de", text_tokens(wanted["tokens"]))


def test_a_window_that_loops_is_tried_again_and_silence_is_skipped(tmp_path, monkeypatch):
    ours = strop.Transcriber(TINY, threads=1)  # larger models hear the sentence once, and do not loop
    samples = spoken(tmp_path / "a.wav", "Thank you very much. " * 12)
    once, again = (ours.transcribe(samples, retry=retry).segments[0] for retry in (False, True))
    assert once.compression_ratio > 2.4 and once.temperature == 0 < again.temperature
    monkeypatch.setattr("strop.speech.transcriber.UNLIKELY", -0.05)
    assert not ours.transcribe(np.zeros(5 * RATE, np.float32), language="en").segments


def test_a_warmed_folder_transcribes_with_no_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))
    assert command("warm", folder := locate(TINY), "--threads", 1, "--target", "host").status == 0
    samples = spoken(tmp_path / "a.wav", "Hello, this is a test.")
    assert "hello, this is" in strop.Transcriber(folder, compile=False).transcribe(samples).text.lower()


def test_the_command(tmp_path):
    spoken(tmp_path / "a.wav", "Hello, this is a test.")
    assert "hello, this is" in command("transcribe", TINY, tmp_path / "a.wav", "--json").json["text"].lower()
    assert command("transcribe", TINY, tmp_path / "a.wav", "-o", tmp_path / "a.vtt").status == 0
    assert (tmp_path / "a.vtt").read_text().startswith("WEBVTT\n\n00:00:00.000 --> ")


def test_the_command_reads_a_pipe_by_its_name(tmp_path):
    spoken(tmp_path / "a.wav", "Hello, this is a test.")
    arguments = [sys.executable, "-m", "strop", "transcribe", TINY, "/dev/stdin"]
    assert b"hello, this is" in subprocess.check_output(arguments, input=(tmp_path / "a.wav").read_bytes()).lower()


def peak_memory(speech, seconds, path):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.resize(np.int16(speech * 32767), seconds * RATE).tobytes())
    program = "import strop, sys; strop.Transcriber(sys.argv[1]).transcribe(sys.argv[2]).text\n"
    program += "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    return int(subprocess.check_output([sys.executable, "-c", program, TINY, path])) >> 10


def test_memory_does_not_grow_with_the_recording(speech, tmp_path):
    _, minute, long = (peak_memory(speech, seconds, tmp_path / "a.wav") for seconds in (1, 60, 3600 if LONG else 150))
    print(f"{minute} MB for a minute, {long} MB for the long recording")
    assert long < 1.1 * minute


@pytest.mark.parametrize("name", TRANSLATORS)
def test_text_to_text_gives_the_same_tokens(name):
    ours, tokenizer = strop.Decoder(name, threads=1), transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    text = "translate English to German: " + PASSAGES[0][:200]
    for beams in (1, 4):
        wanted = theirs.generate(**tokenizer(text, return_tensors="pt"), num_beams=beams, max_new_tokens=70)[0]
        answer = ours.generate(text, beams=beams, max_tokens=70)
        assert answer.text == tokenizer.decode(wanted, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert answer.tokens == [token for token in wanted[1:].tolist() if token != tokenizer.eos_token_id]
