"""A tiny Llama with random weights, as safetensors and as GGUF, and its logits by plain NumPy in float64."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

VOCABULARY, WIDTH, HEADS, SHARED, DEPTH, INNER, LAYERS = 80, 64, 4, 2, 16, 96, 2
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": SHARED,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
LAYER_SHAPES = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * DEPTH, WIDTH),
    "self_attn.k_proj": (SHARED * DEPTH, WIDTH),
    "self_attn.v_proj": (SHARED * DEPTH, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * DEPTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
SHAPES = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
SHAPES |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in LAYER_SHAPES.items()}
_rng = np.random.default_rng(0)
WEIGHTS = {
    f"model.{name}.weight": np.float32(_rng.standard_normal(shape) / shape[-1] ** 0.5 + (len(shape) == 1))
    for name, shape in SHAPES.items()
}


def write_safetensors(folder, weights=WEIGHTS, **fields):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    save_file(weights, folder / "model.safetensors")
    return folder


def write_gguf(path, form="Q8_0", architecture="llama", with_tokenizer=False, **options):
    """Returns the weights as the file holds them. `options` are the writer's. The tokenizer's letters start at "0"."""
    writer, kind = gguf.GGUFWriter(path, architecture, **options), gguf.GGMLQuantizationType[form]
    writer.add_context_length(CONFIG["max_position_embeddings"])
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(SHARED)
    writer.add_layer_norm_rms_eps(CONFIG["rms_norm_eps"])
    if with_tokenizer:
        writer.add_tokenizer_model("llama")
        writer.add_token_list([chr(ord("0") + i) for i in range(VOCABULARY)])
    names, held = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS), {}
    for key, array in WEIGHTS.items():
        own = kind if array.ndim == 2 else gguf.GGMLQuantizationType.F32
        held[key] = gguf.dequantize(stored := gguf.quantize(array, own), own)
        if "q_proj" in key or "k_proj" in key:
            stored = stored.reshape(-1, 2, DEPTH // 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(key, (".weight",)), stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def logits_after(tokens, weights=WEIGHTS):
    def weight(name):
        return weights[f"model.{name}.weight"].astype(float)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight(name)

    def turned(x):
        angles = np.arange(len(x))[:, None, None] * 10000.0 ** -(np.arange(0, DEPTH, 2) / DEPTH)
        pairs = (x[..., : DEPTH // 2] + 1j * x[..., DEPTH // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weight("embed_tokens")[list(tokens)]
    for layer in (f"layers.{i}" for i in range(LAYERS)):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((y @ weight(f"{layer}.self_attn.{part}_proj").T).reshape(len(x), -1, DEPTH) for part in "qkv")
        k, v = (each.repeat(HEADS // SHARED, 1).swapaxes(0, 1) for each in (turned(k), v))
        powers = np.tril(np.exp(turned(q).swapaxes(0, 1) @ k.swapaxes(1, 2) / DEPTH**0.5))
        mixed = (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)
        x = x + mixed @ weight(f"{layer}.self_attn.o_proj").T
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (y @ weight(f"{layer}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm(x[-1], "norm") @ weight("embed_tokens").T
