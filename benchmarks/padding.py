"""A batch of 32 texts, about half padding, on one thread, beside ONNX Runtime and CTranslate2; and the same unpadded.

The cross-encoder skips its padding by default. MiniLM gives every token, so it needs `skip_padding=True`.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from support.catalog import models_folder
from support.measure import arguments, in_new_process, markdown, selected, timed

import strop

TEXTS, LONGEST = 32, 128
CASES = {"cross-encoder": None, "minilm-float32": "model.onnx", "minilm-int8": "model_quantized.onnx"}


def batch(lengths: np.ndarray) -> dict[str, np.ndarray]:
    mask = (np.arange(LONGEST) < lengths[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(2000, 20000, mask.shape)
    ids[:, 0], ids[np.arange(TEXTS), lengths - 1] = 101, 102
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def export_cross_encoder(folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export("cross-encoder/ms-marco-MiniLM-L6-v2", folder, task="text-classification", do_validation=False)


def convert_minilm(folder: Path) -> None:
    ctranslate2.converters.TransformersConverter("sentence-transformers/all-MiniLM-L6-v2").convert(str(folder))


def made(name: str, make) -> Path:
    if not (folder := models_folder() / name).exists():
        in_new_process(make, folder)
    return folder


def rows_of(name: str, args) -> list[list[str]]:
    if file := CASES[name]:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    else:
        path = made("cross-encoder", export_cross_encoder) / "model.onnx"
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session, model = onnxruntime.InferenceSession(path, settings), strop.load(path, threads=1, skip_padding=bool(file))
    whole, rows = strop.load(path, threads=1, skip=["attention/packed", "select-early"]), []
    for lengths in (np.random.default_rng(0).permutation(np.linspace(8, LONGEST, TEXTS)), np.full(TEXTS, LONGEST)):
        feed = batch(lengths := lengths.astype(int))
        runs = {"strop": partial(model.run, feed), "whole": partial(whole.run, feed)}
        runs["ONNX Runtime"] = partial(session.run, None, feed)
        if file:
            folder = str(made("minilm-ct2", convert_minilm))
            encoder = ctranslate2.Encoder(folder, compute_type=name.partition("-")[2], intra_threads=1)
            texts = [ids[:length].tolist() for ids, length in zip(feed["input_ids"], lengths)]
            runs["CTranslate2"] = partial(encoder.forward_batch, texts)
        (got,), (expected,) = model.run(feed), session.run(None, feed)
        expected = expected * feed["attention_mask"][..., None] if file else expected
        error = np.abs(got - expected).max() / np.ptp(expected)
        assert error < (0.1 if "int8" in name else 1e-4), f"{name} is off by {error:.1e} of its range"
        ours, *others = timed(args, runs, 3)
        ratios = [f"{each / ours:.2f}x" for each in others] + [""] * (4 - len(runs))
        rows.append([name, f"{1 - lengths.mean() / LONGEST:.0%}", f"{ours * 1e3:.0f}", *ratios, f"{error:.0e}"])
    return rows


if __name__ == "__main__":
    args = arguments(__doc__)
    heads = ["Model", "Padding", "strop, ms", "Over all tokens", "Over ONNX Runtime", "Over CTranslate2", "Error"]
    print(markdown(heads, [row for name in selected(args, CASES) for row in rows_of(name, args)]))
