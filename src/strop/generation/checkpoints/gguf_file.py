"""A GGUF file, as llama.cpp writes it, translated into transformers' configuration and names of tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.generation.checkpoints.architecture import Architecture
from strop.generation.checkpoints.tensors import Tensor, Tensors
from strop.operators.numbers.ggml import FORMATS

FAMILIES = {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}  # where the names differ
FIELDS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "_value_length",  # the tensors' shapes show whether it differs
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
ROPE_FIELDS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
ROPE_TENSORS = {"rope_freqs": "factor", "rope_factors_short": "short_factor", "rope_factors_long": "long_factor"}
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
PHI3_NAMES = {"ffn_up": "mlp.gate_up_proj"}
LARGEST_GEMMAS = {("gemma2", 46), ("gemma3", 62)}  # by their layers, as llama.cpp tells them; the file does not say


class GgufFile:
    def __init__(self, paths: Iterable[Any]) -> None:
        import gguf

        try:
            parts = [gguf.GGUFReader(path) for path in paths]
            self.fields = {name: field.contents() for name, field in parts[0].fields.items()}
        except (LookupError, OverflowError, ValueError) as error:
            raise ModelError(f"it is damaged, cut short or not a GGUF file: {error}") from None
        if parts[0].byte_order == "S":
            raise ModelError("its bytes are in another CPU's order; convert it with gguf-convert-endian")
        self.kind = self.fields.get("general.architecture")
        self.stored = {tensor.name: tensor for part in parts for tensor in part.tensors}

    @property
    def is_quantized(self) -> bool:
        return any(each.tensor_type.name.lower() in FORMATS for each in self.stored.values())

    def text_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if name.startswith(("tokenizer.", "general."))}

    def config(self) -> dict[str, Any]:
        """A field that has no translation keeps its own name, by which it is then refused."""
        prefix = f"{self.kind}."
        own = {name.removeprefix(prefix): value for name, value in self.fields.items() if name.startswith(prefix)}
        own.pop("rope.scaling.finetuned", None)
        turned, rope = own.pop("rope.dimension_count", None), self._rope(own)
        config: dict[str, Any] = {"model_type": FAMILIES.get(str(self.kind), self.kind)}
        config |= {"head_dim": None, "num_key_value_heads": None}  # a family's defaults do not hold here
        config |= {FIELDS.get(name, prefix + name): value for name, value in own.items()}
        config |= {"rope_scaling": rope, "tie_word_embeddings": "output.weight" not in self.stored}
        width, heads = config.get("hidden_size"), config.get("num_attention_heads")
        if isinstance(width, int) and isinstance(heads, int) and 0 < heads <= width:
            depth = config["head_dim"] or width // heads
            config["partial_rotary_factor"] = ((turned or depth) + 0.5) / depth  # the half survives any rounding
            if self.kind in ("gemma2", "gemma3"):
                is_largest = (self.kind, config.get("num_hidden_layers")) in LARGEST_GEMMAS
                config["query_pre_attn_scalar"] = width // heads if is_largest else depth
        if self.kind == "qwen3moe":
            config["norm_topk_prob"] = True
        if self.kind == "phi3" or (self.kind == "gemma3" and "sliding_window" not in config):
            config["sliding_window"] = None  # as in llama.cpp, since its converter once wrote wrong ones for Phi-3
        return config

    def _rope(self, own: dict[str, Any]) -> dict[str, Any]:
        """Takes its fields out of `own`."""
        rope = {ROPE_FIELDS[name]: own.pop(name) for name in list(own) if name in ROPE_FIELDS}
        if rope.get("rope_type") == "none" or not rope.get("factor"):
            rope |= {"rope_type": "default", "factor": 1.0}
        for name, field in ROPE_TENSORS.items():
            if tensor := self.stored.get(f"{name}.weight"):
                rope[field] = (tensor.data * rope["factor"]).tolist()
                rope["rope_type"] = "linear" if field == "factor" else "longrope"
        return {"rope_type": "linear", **rope}

    def tensors(self, architecture: Architecture) -> Tensors:
        names = NAMES | (GEMMA_NAMES if architecture.family.is_gemma else PHI3_NAMES if self.kind == "phi3" else {})
        readers: dict[str, Callable[[], Tensor]] = {}
        for key, tensor in self.stored.items():
            match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", key)
            layer, name, role = match.groups() if match else (None, key, "")
            if name not in ROPE_TENSORS:
                prefix = "" if layer is None else f"layers.{layer}."
                own_name = f"{prefix}{names[name]}.{role}" if name in names else key
                readers[own_name] = partial(self._read, tensor, name, architecture)
        return Tensors(readers)

    def _read(self, stored: Any, name: str, architecture: Architecture) -> Tensor:
        tensor = _tensor(stored)
        if architecture.family.is_gemma and name.endswith("norm"):  # the converter has added the 1
            return Tensor(tensor.data.astype(np.float32) - 1)
        if self.kind == "llama" and name in ("attn_q", "attn_k") and len(tensor.data) % architecture.depth == 0:
            # The converter has put the two features of each rotary pair side by side.
            rows = np.arange(len(tensor.data)).reshape(-1, architecture.depth // 2, 2)
            return tensor[rows.swapaxes(1, 2).ravel()]
        return tensor


def _tensor(stored: Any) -> Tensor:
    import ml_dtypes

    kind, data = stored.tensor_type.name, np.asarray(stored.data)
    if kind in ("F16", "F32", "BF16"):
        return Tensor(data.view(ml_dtypes.bfloat16) if kind == "BF16" else data)
    if kind.lower() not in FORMATS:
        known = ", ".join(name.upper() for name in FORMATS)
        raise ModelError(f"the tensor {stored.name!r} is {kind}; choose a file whose types are among {known}")
    return Tensor(data, FORMATS[kind.lower()])
