"""Models that load from their weights: against transformers on safetensors and exports, and llama.cpp on GGUF."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model
from scipy.special import log_softmax
from support import gguf_files

from strop.generation.checkpoints import open_engine

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 1024}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}
LONG = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2, 3, 5, 8, 13]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
GEMMA = {"head_dim": 32, "sliding_window": 24, "query_pre_attn_scalar": 20}
DECODERS = {
    "llama": ("llama", {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 24}),
    "qwen2": ("qwen2", {"rope_scaling": YARN, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "mlp_only_layers": [1]}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", {"rope_scaling": LONG, "partial_rotary_factor": 0.75, "sliding_window": 100, **ORIGINAL}),
}


def randomized(model, gain=1.0):
    """Norms and biases too, which would otherwise be all ones or zeros."""
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        if tensor.requires_grad:
            is_scale = tensor.ndim == 1 and name.endswith("weight") and "gemma" not in model.config.model_type
            spread = 0.2 if tensor.ndim == 1 else gain / tensor[0].numel() ** 0.5
            tensor.data = torch.randn(tensor.shape) * spread + (1 if is_scale else 0)
    return model.eval().requires_grad_(False)


def decoder(kind, **fields):
    config = transformers.AutoConfig.for_model(kind, **{**TOKENS, **SIZES, **HEADS, **fields})
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def tokens_of(count, seed=0):
    return np.random.default_rng(seed).integers(3, 96, count).tolist()


@pytest.mark.parametrize("name", DECODERS)
def test_each_family_gives_transformers_logits(name, tmp_path):
    """The lengths cross pages, windows, the long rope's switch and a chunk. Two sequences share each pass."""
    kind, fields = DECODERS[name]
    model = decoder(kind, **fields)
    model.to(torch.bfloat16 if name == "qwen3" else torch.float32).save_pretrained(tmp_path, max_shard_size="200KB")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager", dtype="float32")
    engine, texts = open_engine(tmp_path), [tokens_of(700, seed) for seed in (0, 1)]
    caches = [engine.cache(), engine.cache()]
    for ends in [(1, 17), (2, 63), (40, 64), (41, 65), (600, 66), (601, 530)]:
        got = engine.run([(cache, text[cache.length : end]) for cache, text, end in zip(caches, texts, ends)])
        for logits, text, end in zip(got, texts, ends):
            expected = model(torch.tensor([text[:end]])).logits[0, -1].detach().numpy()
            np.testing.assert_allclose(logits, expected, atol=1e-4 * np.ptp(expected), rtol=0)
    caches[0].rewind(30)
    expected = model(torch.tensor([texts[0][:30] + [7]])).logits[0, -1].detach().numpy()
    np.testing.assert_allclose(engine.run([(caches[0], [7])])[0], expected, atol=1e-4 * np.ptp(expected), rtol=0)


def test_gemma_3_with_its_eyes_closed(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config({**TOKENS, **SIZES, **HEADS, **GEMMA}, vision | {"image_size": 32}, 4)
    (model := randomized(transformers.Gemma3ForConditionalGeneration(config))).save_pretrained(tmp_path)
    engine, text = open_engine(tmp_path), tokens_of(50)
    expected = model(torch.tensor([text])).logits[0, -1].numpy()
    np.testing.assert_allclose(engine.run([(engine.cache(), text)])[0], expected, atol=1e-4 * np.ptp(expected))


WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
GGUF_CASES = [
    ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}, "Q4_K_M"),
    ("llama", {"hidden_size": 192, "head_dim": 48}, "Q4_K_M"),  # too narrow for K forms, so it gets Q5_0 and Q8_0
    ("mistral", {}, "Q4_0"),
    ("qwen2", {"rope_scaling": YARN}, "Q8_0"),
    ("qwen3", {}, "Q5_K_M"),
    ("qwen3_moe", {**EXPERTS, "moe_intermediate_size": 64, "num_hidden_layers": 1}, "Q8_0"),
    ("gemma2", {"sliding_window": 24}, "Q3_K_M"),
    ("gemma3_text", {"sliding_window": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "Q6_K"),
    ("phi3", {"partial_rotary_factor": 0.75}, "F16"),
]


def llama_cpp_logits(path, text):
    with closing(gguf_files.LlamaCpp(path, threads=1, context=256)) as peer:
        return np.array(peer.extend([text], every=True))


@pytest.mark.parametrize(("kind", "fields", "form"), GGUF_CASES)
def test_gguf_files_give_llama_cpp_s_perplexity(kind, fields, form, tmp_path):
    """Both round the inputs of products to bytes. That must cost strop no more, beside the same weights as floats."""
    halves = gguf_files.write_gguf(decoder(kind, **(WIDE | fields)), tmp_path / "halves.gguf")
    path, text = gguf_files.quantize(halves, form, tmp_path / "model.gguf"), tokens_of(201)
    expected, exact = (llama_cpp_logits(each, text[:-1]) for each in (path, gguf_files.quantize(path, "F32", halves)))
    cache = (engine := open_engine(path)).cache()
    got = np.array([engine.run([(cache, [token])])[0] for token in text[:-1]])
    assert np.median(np.abs(got - exact)) < 1.1 * np.median(np.abs(expected - exact)) + 1e-3  # its keys are float16
    ours, theirs = (np.exp(-log_softmax(each, 1)[np.arange(200), text[1:]].mean()) for each in (got, expected))
    assert ours == pytest.approx(theirs, rel=0.01)


T5 = {"d_model": 32, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 3, "d_kv": 16, "d_ff": 48}
SIDES = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
BART = {"d_model": 32, **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in SIDES.items()}}
ENCODER_DECODERS = {
    "t5": ("t5", T5),
    "flan-t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", BART),
    "marian": ("marian", BART | {"scale_embedding": True, "activation_function": "swish"}),
    "whisper": ("whisper", BART | {"num_mel_bins": 8, "begin_suppress_tokens": None}),
}


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_encoder_decoders_give_transformers_logits(name, exported, tmp_path):
    """Two branches of one source share each pass with a sequence of another."""
    (kind, fields), rng = ENCODER_DECODERS[name], np.random.default_rng(0)
    config = transformers.AutoConfig.for_model(kind, **TOKENS, **fields, decoder_start_token_id=1)
    hears = kind == "whisper"
    auto = transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
    model = randomized(auto.from_config(config), gain=0.7)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    if exported:
        task = "automatic-speech-recognition" if hears else "text2text-generation"
        onnx_export_from_model(copy.deepcopy(model), tmp_path, task=f"{task}-with-past", do_validation=False)
    else:
        model.save_pretrained(tmp_path)
    sources = [rng.standard_normal((8, 3000), np.float32) if hears else np.array(tokens_of(n)) for n in (5, 300)]
    engine, start = open_engine(tmp_path), tokens_of(150)
    first, other = (engine.encode(source) for source in sources)
    engine.run([(first, start)])
    rows = [(first, [5]), (first.copy(), [6, 7]), (other, [1])]
    cases = [(sources[0], [*start, 5]), (sources[0], [*start, 6, 7]), (sources[1], [1])]
    for logits, (source, text) in zip(engine.run(rows), cases, strict=True):
        expected = model(torch.tensor(source[None]), decoder_input_ids=torch.tensor([text])).logits[0, -1].numpy()
        np.testing.assert_allclose(logits, expected, atol=1e-4 * np.ptp(expected), rtol=0)
