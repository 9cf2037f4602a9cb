"""Whisper-tiny and flan-t5-small through optimum's `generate`, end to end, with and without `install()`."""

from __future__ import annotations

import argparse
import shutil
import wave
from pathlib import Path

import numpy as np
from support.catalog import SHARED, models_folder
from support.measure import in_new_process, markdown, selected, stopwatch

MODELS = {
    "whisper-tiny": ("openai/whisper-tiny", "ORTModelForSpeechSeq2Seq", "automatic-speech-recognition-with-past"),
    "flan-t5-small": ("google/flan-t5-small", "ORTModelForSeq2SeqLM", "text2text-generation-with-past"),
}
TEXT = "Translate to German: The old lighthouse keeper climbed the stairs every evening and lit the lamp for ships."
BEAMS, TOKENS = (1, 4), 32


def exported(name: str) -> Path:
    if not (folder := models_folder() / f"{name}-optimum").exists():
        from optimum.exporters.onnx import main_export

        shutil.rmtree(part := folder.with_suffix(".part"), ignore_errors=True)
        main_export(MODELS[name][0], part, task=MODELS[name][2], do_validation=False)
        part.rename(folder)
    return folder


def inputs(name: str, folder: Path):
    import transformers

    if "t5" in name:
        return transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    with wave.open(str(SHARED / "models/samples/yes_1000ms.wav")) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)
    return {**features(np.tile(sound, 20), sampling_rate=16000, return_tensors="pt"), "language": "en"}


def measure(name: str, folder: Path, on_strop: bool, threads: int, rounds: int) -> list[tuple[float, list[int]]]:
    """The best time and the tokens, for each number of beams."""
    if on_strop:
        import strop.compat.onnxruntime

        strop.compat.onnxruntime.install(fallback=False)
    import onnxruntime
    import optimum.onnxruntime
    import torch

    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    merged = "t5" not in name  # optimum gives flan-t5's merged decoder a cache of the wrong shape, on either runtime
    kind = getattr(optimum.onnxruntime, MODELS[name][1])
    model = kind.from_pretrained(folder, session_options=options, use_merged=merged)
    given, results = {**inputs(name, folder), "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}, []
    for beams in BEAMS:
        tokens = model.generate(**given, num_beams=beams).tolist()
        results.append((min(stopwatch(model.generate, **given, num_beams=beams) for _ in range(rounds)), tokens))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the models whose names contain one of these")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args, rows = parser.parse_args(), []
    for name in selected(args, MODELS):
        folder = in_new_process(exported, name)
        both = [in_new_process(measure, name, folder, side, args.threads, args.rounds) for side in (True, False)]
        for beams, (ours, tokens), (theirs, expected) in zip(BEAMS, *both):
            rows.append(
                [name, beams, f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.2f}x", tokens == expected]
            )
    print(markdown([f"{TOKENS} tokens", "Beams", "strop, ms", "ONNX Runtime, ms", "Gain", "Same tokens"], rows))
