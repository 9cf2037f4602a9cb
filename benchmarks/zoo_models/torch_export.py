"""`python -m zoo_models.torch_export FILE...` exports with TorchScript or `torch.export`, as each file's name says."""

from __future__ import annotations

import logging
import warnings
from functools import partial

import torch
import transformers
from torch import nn

from zoo_models import EXAMPLE, SIZES, export_all, torch_models, transformers_models
from zoo_models.torch_models import ids


class Wrapper(nn.Module):
    """A model of transformers as a function of tensors. For each kind of input, one method makes it and one runs it."""

    def __init__(self, name, entry):
        super().__init__()
        config = transformers.AutoConfig.for_model(name, **entry.config)
        kind = transformers.AutoModelForObjectDetection if entry.field == "detection" else transformers.AutoModel
        self.model, self.entry = kind.from_config(config, attn_implementation="eager"), entry

    def inputs(self, batch, a, b):
        config, (rows, columns) = self.model.config, (self.entry.step * n + self.entry.extra for n in (a, b))
        match self.entry.inputs:
            case "tokens" | "translation":
                mask = (torch.arange(rows) <= rows - 1 - torch.arange(batch)[:, None] % rows).long()
                return [ids(batch, rows), mask, ids(batch, columns)][: 3 if self.entry.inputs == "translation" else 2]
            case "cached":  # a prompt comes first, with nothing cached
                past = 0 if (batch, a, b) in (SIZES[0], SIZES[3]) else b
                heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
                width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
                return [ids(batch, a), torch.ones(batch, past + a).long(), *torch.randn(2, batch, heads, past, width)]
            case "image" | "interpolated":
                return [torch.randn(batch, 3, rows, columns)]
        return [
            torch.randn(
                {"wave": (batch, rows), "mono": (batch, 1, rows), "frames": (batch, rows, 16)}[self.entry.inputs]
            )
        ]

    def forward(self, *inputs):
        model, x = self.model, inputs[0]
        match self.entry.inputs:
            case "tokens":
                return model(x, attention_mask=inputs[1])[0]
            case "translation":
                # Under Dynamo, the library makes BART a mask of the wrong size if it is given none.
                seen = torch.ones_like(inputs[2]) if torch.compiler.is_dynamo_compiling() else None
                given = {"attention_mask": inputs[1], "decoder_input_ids": inputs[2], "decoder_attention_mask": seen}
                return model(x, **given, use_cache=False)[0]
            case "cached":
                return self.decode(*inputs)
            case "interpolated":
                return model(x, interpolate_pos_encoding=True)[0]
            case "mono":  # without the quantiser, whose ties any rounding would turn
                return model.decoder(model.encoder(x))
            case "frames":
                return getattr(model, "encoder", model)(x)[0] if model.config.is_encoder_decoder else model(x)[0]
        return model(x)[:2] if self.entry.field == "detection" else model(x)[0]

    def decode(self, tokens, mask, keys, values):
        """Run the decoder with a finished mask, since TorchScript cannot trace the library's own."""
        places = torch.arange(tokens.shape[1]) + keys.shape[2]
        seen = (torch.arange(mask.shape[1]) <= places[:, None]) & mask[:, None, None].bool()
        cache = transformers.DynamicCache([(keys, values)])
        given = {"attention_mask": torch.where(seen, 0.0, -1e9), "cache_position": places, "position_ids": places[None]}
        return self.model(tokens, past_key_values=cache, use_cache=True, **given)[0], *cache[0]


def randomize(model):
    """Weights under which every layer matters: the libraries start many at zero."""
    for weights in model.parameters():
        noise = torch.randn_like(weights)
        weights.data = noise / weights.shape[1:].numel() ** 0.5 if weights.dim() > 1 else weights + noise / 4


def build(name):
    torch.manual_seed(0)
    model = torch_models.MODELS.get(name, partial(Wrapper, name, transformers_models.MODELS.get(name)))().eval()
    randomize(model)
    return model


def export(name, exporter, path):
    model = build(name)
    example, calls = tuple(model.inputs(*EXAMPLE)), [model.inputs(*size) for size in SIZES]
    axes = {
        f"x{i}": [axis for axis in range(x.dim()) if any(call[i].shape[axis] != x.shape[axis] for call in calls)]
        for i, x in enumerate(example)
    }
    if exporter == "script":
        named = {x: {axis: f"{x}_{axis}" if axis else "batch" for axis in each} for x, each in axes.items()}
        options = {"dynamo": False, "dynamic_axes": named, "opset_version": 17}
    else:
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values())
        options = {
            "dynamic_shapes": (shapes,) if isinstance(model, Wrapper) else shapes,
            "external_data": False,
            "verbose": False,
        }
    with torch.no_grad():
        torch.onnx.export(model, example, path, input_names=list(axes), **options)
    return [[x.numpy() for x in inputs] for inputs in calls]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    export_all(export)
