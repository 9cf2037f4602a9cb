"""The 28 benchmark models, and an input for each."""

from __future__ import annotations

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw
from platformdirs import user_cache_path

from strop.runtime.binding import Spec
from strop.tools.audio import read_wav
from strop.tools.images import Scaling, read_image
from strop.tools.inputs import noise

SHARED = Path(os.environ.get("STROP_SHARED_DIR") or Path(__file__).resolve().parents[3] / "shared")
SAMPLES = SHARED / "models" / "samples"
MINILM = "Xenova/all-MiniLM-L6-v2"
BIG_MODELS = ("minilm_f32", "minilm_int8", "resnet50_f32", "resnet50_int8")
TOKENS = 64


def models_folder() -> Path:
    folder = Path(os.environ.get("STROP_MODELS_DIR") or user_cache_path("strop-benchmarks"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def big_model(name: str) -> Path:
    """One of `BIG_MODELS`, fetched or generated into STROP_MODELS_DIR on first use."""
    folder = models_folder()
    path = folder / f"{Path(name).stem}.onnx"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _make(path.stem, path.with_suffix(".part")).replace(path)
    return path


def _make(name: str, path: Path) -> Path:
    quantized = name.endswith("int8")
    if name.startswith("minilm"):
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx" if quantized else "onnx/model.onnx"), path)
    else:
        command = [sys.executable, SHARED / "tools" / "resnet_onnx.py", "timm/resnet50.a1_in1k", path]
        subprocess.run([*command, "--int8"] if quantized else command, check=True)
    return path


def rendered_text() -> BytesIO:
    image, file = Image.new("RGB", (320, 96), "white"), BytesIO()
    ImageDraw.Draw(image).text((12, 24), "Scarlet macaw", "black", font_size=44)
    image.save(file, "PNG")
    return file


@dataclass(eq=False)
class Benchmark:
    name: str
    quantized: bool
    file: Path | None = None
    shapes: dict[str, list[int]] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.file or big_model(self.name)

    def inputs(self, specs: list[Spec]) -> list[np.ndarray]:
        """A photo or a recording where the model takes one, else the manifest's values, else seeded noise."""
        rng = np.random.default_rng(0)
        return [self._input(replace(spec, shape=tuple(self.shapes.get(spec.name, spec.shape))), rng) for spec in specs]

    def _input(self, spec: Spec, rng: np.random.Generator) -> np.ndarray:
        floating = spec.dtype.kind == "f"
        if spec.name in self.values:
            return np.broadcast_to(np.asarray(self.values[spec.name], spec.dtype), spec.shape).copy()
        if len(spec.shape) == 4 and 3 in spec.shape[1::2]:
            return read_image(
                rendered_text() if "ocr" in self.name else SAMPLES / "parrot.jpg",
                spec,
                Scaling([127.5], [127.5]) if floating else None,
            )
        if floating and len(spec.shape) <= 2:
            sound, size = read_wav(SAMPLES / "yes_1000ms.wav"), math.prod(spec.shape)
            return sound[(sound.size - size) // 2 :][:size].reshape(spec.shape)
        return noise(spec.dtype, spec.shape, rng)


def benchmarks(*names: str) -> list[Benchmark]:
    """The benchmark models whose names contain one of `names`, or all."""
    found = [
        Benchmark(
            Path(entry["file"]).stem,
            not entry["numeric"].startswith("float"),
            SHARED / "models" / entry["file"],
            entry.get("input_shapes", {}),
            entry.get("input_values", {}),
        )
        for entry in json.loads((SHARED / "models" / "manifest.json").read_text())["models"]
    ]
    text = {
        "input_ids": np.random.default_rng(0).integers(1000, 20000, TOKENS),
        "attention_mask": 1,
        "token_type_ids": 0,
    }
    for name in BIG_MODELS:
        values = text if name.startswith("minilm") else {}
        found.append(Benchmark(name, name.endswith("int8"), None, {key: [1, TOKENS] for key in values}, values))
    return [benchmark for benchmark in found if not names or any(name in benchmark.name for name in names)]
