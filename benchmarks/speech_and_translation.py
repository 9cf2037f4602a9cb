"""From sound or text to text, beside CTranslate2: Whisper through faster-whisper, and T5.

The case `memory` instead compares the peak memory for an hour of speech with that for a minute.
"""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from itertools import product

import numpy as np
from support.catalog import models_folder
from support.measure import in_new_process, markdown, memory, selected, stopwatch
from support.speech import PASSAGES, long_recording, recording

import strop
from strop.speech.audio import Recording

MODELS = {
    "whisper-tiny": "openai/whisper-tiny",
    "whisper-base": "openai/whisper-base",
    "t5-small": "google-t5/t5-small",
}
COMPUTE_TYPES = {32: "float32", 8: "int8"}
SENTENCES = [f"translate English to German: {passage.partition('. ')[0]}." for passage in PASSAGES]


def convert(name: str, folder: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(MODELS[name], copy_files=["tokenizer.json"]).convert(folder)


def converted(name: str) -> str:
    if not (folder := models_folder() / f"{name}-ctranslate2").exists():
        in_new_process(convert, name, str(folder))
    return str(folder)


def transcribers(name: str, precision: int, threads: int) -> list:
    """strop's and the peer's, as functions of a recording and the beams. Both follow Whisper's usual rules."""
    from faster_whisper import WhisperModel

    ours = strop.Transcriber(MODELS[name], threads=threads, precision=precision)
    theirs = WhisperModel(converted(name), "cpu", compute_type=COMPUTE_TYPES[precision], cpu_threads=threads)

    def transcribe(path: str, beams: int) -> str:
        samples = np.concatenate(list(Recording(path).blocks()))  # the peer's own reader fails with PyAV 19
        return "".join(each.text for each in theirs.transcribe(samples, language="en", beam_size=beams)[0])

    return [lambda path, beams: ours.transcribe(path, language="en", beams=beams).text, transcribe]


def translators(name: str, precision: int, threads: int) -> list:
    import ctranslate2
    from tokenizers import Tokenizer

    ours = strop.Decoder(MODELS[name], threads=threads, precision=precision)
    theirs = ctranslate2.Translator(converted(name), compute_type=COMPUTE_TYPES[precision], intra_threads=threads)
    tokenizer = Tokenizer.from_file(f"{converted(name)}/tokenizer.json")

    def translate(text: str, beams: int) -> str:
        (result,) = theirs.translate_batch([tokenizer.encode(text).tokens], beam_size=beams)
        return tokenizer.decode([tokenizer.token_to_id(token) for token in result.hypotheses[0]])

    return [lambda text, beams: ours.generate(text, beams=beams).text, translate]


def word_errors(texts: list[str]) -> float:
    import jiwer

    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.wer_default])
    return jiwer.wer(PASSAGES, texts, plain, plain)


def measure(name: str, precision: int, threads: int, rounds: int) -> list[list]:
    """For each number of beams: the two times over all the inputs, and how the texts compare."""
    hears = "whisper" in name
    runs = (transcribers if hears else translators)(name, precision, threads)
    inputs, rows = [str(recording(i)) for i in range(len(PASSAGES))] if hears else SENTENCES, []
    for beams in (1, 5):
        texts, seconds = [[], []], [0.0, 0.0]
        for each in inputs:
            for side, run in enumerate(runs):
                answers = []
                job = partial(_keep, answers, run, each, beams)
                seconds[side] += min(stopwatch(job) for _ in range(rounds))
                texts[side].append(answers[0].strip())
        same = f"{sum(a == b for a, b in zip(*texts))} of {len(inputs)} the same"
        rows.append([beams, *seconds, " / ".join(f"{word_errors(each):.1%}" for each in texts) if hears else same])
    return rows


def _keep(answers: list[str], run, given: str, beams: int) -> None:
    answers.append(run(given, beams))


def peak(path: str) -> int:
    assert strop.Transcriber(MODELS["whisper-tiny"], precision=8).transcribe(path, language="en").text
    return memory(peak=True)


def report_memory() -> None:
    _, minute, hour = (in_new_process(peak, str(long_recording(minutes))) / 1e6 for minutes in (1, 1, 60))
    print(f"Peak memory, warm: {minute:.0f} MB for a minute, and {hour:.0f} MB for an hour ({hour / minute:.2f}x).")


def report_speeds(names: list[str], args: argparse.Namespace) -> None:
    rows, gains = [], {precision: [] for precision in COMPUTE_TYPES}
    for name, precision, threads in product(names, COMPUTE_TYPES, args.threads):
        for beams, ours, theirs, texts in in_new_process(measure, name, precision, threads, args.rounds):
            gains[precision].append(theirs / ours)
            rows.append(
                [name, precision, threads, beams, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x", texts]
            )
    heads = ["Model", "Bits", "Threads", "Beams", "strop, s", "CTranslate2, s", "Gain", "Word errors of each, or texts"]
    print(markdown(heads, rows), end="\n\n")
    for precision, found in gains.items():
        print(
            f"At {precision} bits: {statistics.geometric_mean(found):.2f}x in the mean, and at least {min(found):.2f}x."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    if names := list(selected(args, MODELS)):
        report_speeds(names, args)
    if selected(args, {"memory": None}):
        report_memory()
