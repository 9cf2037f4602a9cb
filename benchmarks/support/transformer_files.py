"""Trained transformers from Hugging Face, exported to ONNX on first use."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
from support.catalog import TOKENS, Benchmark, models_folder
from support.measure import in_new_process

TEXT = {"input_ids": np.random.default_rng(0).integers(1000, 20000, (1, TOKENS)), "attention_mask": 1}
# The name on Hugging Face, and the first input.
MODELS = {
    "dinov2": ("facebook/dinov2-small", "pixel_values", [1, 3, 224, 224]),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "input_ids", [1, TOKENS]),
    "whisper": ("openai/whisper-tiny", "input_features", [1, 80, 3000]),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "input_values", [1, 16000]),
    "vit": ("google/vit-base-patch16-224", "pixel_values", [1, 3, 224, 224]),
    "detr": ("facebook/detr-resnet-50", "pixel_values", [1, 3, 480, 640]),
}
# From the names of timm's ResNet, in which DETR's weights are stored, to those of transformers' own.
BACKBONE = [
    (r"model\.conv1", "model.embedder.embedder.convolution"),
    (r"model\.bn1", "model.embedder.embedder.normalization"),
    (r"layer(\d)\.(\d)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}"),
    (r"\.conv(\d)", lambda found: f".layer.{int(found[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda found: f".layer.{int(found[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"^model\.", ""),
]


def exported(label: str) -> Benchmark:
    """`label` is a key of `MODELS`, then "_f32" or "_int8"."""
    name, kind = label.rsplit("_", 1)
    if not (path := models_folder() / f"{label}.onnx").exists():
        part = path.with_suffix(".part")
        in_new_process(*((export, name, part) if kind == "f32" else (quantize, exported(f"{name}_f32").path, part)))
        part.replace(path)
    return Benchmark(label, kind == "int8", path, {}, TEXT)


def quantize(source: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, op_types_to_quantize=["MatMul", "Gather"])


def export(name: str, path: Path) -> None:
    """The model without its head. Of a sequence-to-sequence model, the encoder."""
    import torch
    from transformers import AutoModel

    source, first, shape = MODELS[name]
    model = detr(source) if name == "detr" else AutoModel.from_pretrained(source, dtype=torch.float32)

    class FirstOutput(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x)[0]

    wrapper, example = FirstOutput(), torch.ones(shape, dtype=torch.int64 if first in TEXT else torch.float32)
    wrapper.model = model.encoder if name == "whisper" else model
    torch.onnx.export(wrapper.eval(), (example,), path, input_names=[first], opset_version=17, dynamo=False)


def detr(source: str):
    """Without timm, which needs torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrModel, ResNetConfig

    backbone = ResNetConfig(out_features=[f"stage{i}" for i in range(1, 5)])
    own = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None, "backbone_config": backbone}
    model, weights = DetrModel(DetrConfig(**own)), {}
    for key, tensor in load_file(hf_hub_download(source, "model.safetensors")).items():
        for old, new in BACKBONE:
            key = re.sub(old, new, key)
        weights[key] = tensor
    assert not model.load_state_dict(weights, strict=False).missing_keys
    return model
