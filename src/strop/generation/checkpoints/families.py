"""The families of decoders that load from their weights alone, as a table of what differs among them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]


def _never(config: Config, layer: int) -> bool:
    return False


def _always(config: Config, layer: int) -> bool:
    return True


def _if_asked(config: Config, layer: int) -> bool:
    return bool(config["use_sliding_window"])


def _late_layers(config: Config, layer: int) -> bool:
    return bool(config["use_sliding_window"]) and layer >= config["max_window_layers"]


def _but_every_nth(config: Config, layer: int) -> bool:
    return (layer + 1) % config["sliding_window_pattern"] != 0


@dataclass(frozen=True)
class Family:
    """`defaults` has the fields of `config.json` that it reads beyond `COMMON`, and other defaults for those."""

    defaults: Config = field(default_factory=dict)
    slides: Callable[[Config, int], bool] = _never  # whether a layer sees only a window, unless `layer_types` says
    head_norms: bool = False  # whether each head of the queries and keys is normalised
    is_gemma: bool = False  # the embedding is scaled, each norm's weights lack 1, and each branch ends in a norm too


# The defaults are transformers', since it leaves them out of a nested configuration. `None` follows from other fields.
COMMON: Config = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": None,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "layer_types": None,
}
QWEN: Config = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
EXPERTS: Config = {
    "num_experts": 128,
    "num_local_experts": None,  # its name from transformers 5 on
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": (),
}
GEMMA: Config = {
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
GEMMA2: Config = {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
GEMMA3: Config = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10000.0,
}
MISTRAL: Config = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
PHI3: Config = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

FAMILIES = {
    "llama": Family(),
    "mistral": Family(MISTRAL, _always),
    "qwen2": Family(QWEN, _late_layers),
    "qwen3": Family({**QWEN, "head_dim": 128}, _late_layers, head_norms=True),
    "qwen3_moe": Family({**QWEN, **EXPERTS}, _if_asked, head_norms=True),
    "gemma2": Family({**GEMMA, **GEMMA2}, _but_every_nth, is_gemma=True),
    "gemma3_text": Family({**GEMMA, **GEMMA3}, _but_every_nth, head_norms=True, is_gemma=True),
    "phi3": Family(PHI3, _always),
}

# Fields that cannot change a logit: for training, for generation, for other programs, or told by the weights too.
IGNORED = r"""(?x)
    _.* | .*_token_ids? | .*dropout | .*_pdrop | unsloth_.* | output_.* | .*_version | transformers\.js_config
    | architectures | model_type | auto_map | (torch_)?dtype | initializer_range | use_cache | cache_implementation
    | pretraining_tp | router_aux_loss_coef | is_llama_config | attention_bias | mlp_bias | lm_head_bias
    | sliding_window_size | id2label | label2id | return_dict(_in_generate)? | torchscript | use_bfloat16
    | tf_legacy_loss | chunk_size_feed_forward | is_decoder | gradient_checkpointing | name_or_path
    | (max|min)_(sequence_)?length | do_sample | early_stopping | num_beams? | num_beam_groups | num_return_sequences
    | .*_penalty | temperature | top_k | top_p | typical_p | .*no_repeat_ngram_size | remove_invalid_values
"""
# Fields that change nothing as long as they have these values.
NEUTRAL: Config = {
    "rope_interleaved": False,
    "use_mrope": False,
    "use_bidirectional_attention": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
    "full_attn_mod": 1,
    "interpolate_factor": 1,
}
