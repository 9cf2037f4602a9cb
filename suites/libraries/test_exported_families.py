"""Tiny random decoders of many families, as both exporters write them, against each exporter's own runtime.

The prompts cross the chunks in which strop reads them, the sliding window, and the length at which a long rope starts.
"""

import numpy as np
import onnxruntime_genai
import pytest
import tiny_models
import torch
import transformers
from onnxruntime_genai.models.builder import create_model
from optimum.exporters.onnx import onnx_export_from_model
from support.decoder_runtimes import onnxruntime_session

import strop
from strop.generation.exported import CHUNK

WINDOW, SHORT_ROPE = 300, 4096  # onnxruntime-genai knows no other length for the change of rope
SIZES = tiny_models.TOKENS | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 2048, "initializer_range": 0.15}
GROUPED = {"num_key_value_heads": 2}
WINDOWED = GROUPED | {"sliding_window": WINDOW}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + 3 * i for i in range(8)]}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": ("llama", GROUPED | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 256}}),
    "mistral": ("mistral", WINDOWED),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 16}),
    "gemma": ("gemma", GROUPED | {"head_dim": 16}),
    "gemma2": ("gemma2", WINDOWED | {"head_dim": 16}),
    "gemma3": ("gemma3_text", WINDOWED | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}),
    "phi": ("phi", {"hidden_size": 128}),
    "phi3": ("phi3", WINDOWED | {"original_max_position_embeddings": 2048}),
    "phi3-long": ("phi3", GROUPED | {"max_position_embeddings": 2 * SHORT_ROPE, "rope_scaling": LONG_ROPE}),
    "granite": ("granite", GROUPED | {"embedding_multiplier": 2.0, "logits_scaling": 2.0}),
    "olmo": ("olmo", {}),
}
EDGES = [1, 2, WINDOW, WINDOW + 1, WINDOW + 2, CHUNK, CHUNK + 1, CHUNK + 2, 2 * CHUNK, 2 * CHUNK + 1]


def made(family):
    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings))


def by_optimum(family, folder):
    """Exports the model, and gives a function from a prompt to its runtime's logits."""
    onnx_export_from_model(made(family).eval(), folder, task="text-generation-with-past", do_validation=False)
    tiny_models.tokenizer().save_pretrained(folder)
    session = onnxruntime_session(folder, 1)
    return lambda tokens: session.start(tokens)[-1]


def by_genai(family, folder, precision="fp32"):
    made(family).save_pretrained(folder / "original")
    tiny_models.tokenizer().save_pretrained(folder / "original")
    create_model("", str(folder / "original"), str(folder), precision, "cpu", str(folder / "cache"), hf_token="false")
    model = onnxruntime_genai.Model(str(folder))

    def logits(tokens):
        options = onnxruntime_genai.GeneratorParams(model)
        options.set_search_options(max_length=len(tokens) + 1)
        generator = onnxruntime_genai.Generator(model, options)
        generator.append_tokens(np.array(tokens, np.int32))
        return generator.get_logits().ravel()

    return logits


def check(folder, theirs, lengths, tolerance=1e-4):
    """Each prompt whole; then each reached from the one before it; then from the one after it, by rewinding."""
    decoder = strop.Decoder(folder, threads=1)
    tokens = np.random.default_rng(0).integers(3, len(tiny_models.WORDS), max(lengths)).tolist()
    wanted, context = {length: theirs(tokens[:length]) for length in lengths}, decoder.context()

    def compare(got, length, how):
        np.testing.assert_allclose(got, wanted[length], 0, tolerance * np.ptp(got), err_msg=f"{length} tokens, {how}")

    for length in lengths:
        compare(decoder.context().extend(tokens[:length]), length, "whole")
        compare(context.extend(tokens[context.length : length]), length, "continued")
    for length in reversed(lengths):
        context.rewind(length - 1)
        compare(context.extend(tokens[length - 1 : length]), length, "rewound")


@pytest.mark.parametrize("export", [by_genai, by_optimum])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_the_exporters_runtime(family, export, tmp_path):
    lengths = [CHUNK + 1, SHORT_ROPE, SHORT_ROPE + 1, SHORT_ROPE + CHUNK + 2] if family == "phi3-long" else EDGES
    check(tmp_path, export(family, tmp_path), lengths)


def test_an_export_that_takes_no_chunks(tmp_path):
    """In float16 the builder writes MultiHeadAttention, and rounds as it goes."""
    check(tmp_path, by_genai("llama", tmp_path, "fp16"), EDGES, tolerance=5e-3)
