"""The models whose first load is timed, each with an input, and a copy of it that has other weights."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from decoder_files import decoder_folder
from huggingface_hub import hf_hub_download
from support.catalog import Benchmark, benchmarks, models_folder

import strop

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"
SPOKEN = {"input": np.arange(50)[None] % 40, "input_lengths": [50], "scales": [0.667, 1, 0.8]}
SPOKEN_IN_STYLE = {"input_ids": np.arange(12)[None] + 40, "style": np.zeros((1, 256)), "speed": [1]}
PROMPT = dict.fromkeys(["input_ids", "attention_mask", "position_ids"], np.ones((1, 8), int))
NO_PAST = np.zeros((1, 3, 0, 64))
ROWS = np.random.default_rng(0).normal(size=(1000, 20)).astype(np.float32)
CHANGED_TENSORS = 8


@dataclass
class Case:
    path: Path
    inputs: list[np.ndarray]
    with_new_weights: Callable[[Path], Path]  # writes that model in a folder


def standard_cases() -> dict[str, Callable[[], Case]]:
    return {model.name: partial(_standard, model) for model in benchmarks()}


def large_cases() -> dict[str, Callable[[], Case]]:
    return {
        "piper": lambda: _given(Path(hf_hub_download(*PIPER)), SPOKEN),
        "kokoro_int8": lambda: _given(Path(hf_hub_download(*KOKORO)), SPOKEN_IN_STYLE),
        "smollm2_float": lambda: _given(decoder_folder("float") / "model.onnx", PROMPT),
        "smollm2_genai": lambda: _given(decoder_folder("genai") / "model.onnx", PROMPT),
        "isolation_forest": lambda: Case(_forest(0, models_folder()), [ROWS], partial(_forest, 1)),
    }


def _standard(model: Benchmark) -> Case:
    inputs = model.inputs(strop.load(model.path, device="reference").inputs)
    return Case(model.path, inputs, partial(_with_swapped_weights, model.path))


def _given(path: Path, values: dict[str, object]) -> Case:
    specs = strop.load(path, device="reference").inputs
    inputs = [np.asarray(values.get(spec.name, NO_PAST), spec.dtype) for spec in specs]
    return Case(path, inputs, partial(_with_swapped_weights, path))


def _forest(seed: int, folder: Path) -> Path:
    from skl2onnx import to_onnx
    from sklearn.ensemble import IsolationForest

    forest = IsolationForest(n_estimators=100, random_state=seed).fit(ROWS)
    path = folder / f"isolation_forest_{seed}.onnx"
    path.write_bytes(to_onnx(forest, ROWS[:1], target_opset={"": 17, "ai.onnx.ml": 3}).SerializeToString())
    return path


def _with_swapped_weights(path: Path, folder: Path) -> Path:
    """A copy in which two runs of elements change places in each of the largest tensors. Scales stay as they are."""
    graph = strop.load(path, device="reference").graph
    constants = [x.data for node in graph.walk() for x in node.inputs if x is not None and x.data is not None]
    constants += [attr for node in graph.walk() for attr in node.attrs.values() if isinstance(attr, np.ndarray)]
    largest = sorted(constants, key=lambda data: -data.nbytes)[:CHANGED_TENSORS]
    *others, heaviest = sorted(path.parent.glob(f"{path.name}*"), key=lambda file: file.stat().st_size)
    for file in others:
        shutil.copyfile(file, folder / file.name)
    content = original = heaviest.read_bytes()
    for data in largest:
        first, second = data.flat[:32].tobytes(), data.flat[32:64].tobytes()
        content = content.replace(first + second, second + first, 1)
    assert content != original, f"no weights were found in {heaviest}"
    (folder / heaviest.name).write_bytes(content)
    return folder / path.name
