"""`Architecture`: all that a decoder's network needs to know, from the fields of its `config.json`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from strop.errors import ModelError
from strop.generation.checkpoints.families import COMMON, FAMILIES, IGNORED, NEUTRAL, Config, Family
from strop.generation.checkpoints.rope import Rope, rope_of

MOST_LAYERS, DEEPEST_HEAD = 1024, 1024
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    normalized: bool  # whether the weights of the chosen ones sum to 1


@dataclass(frozen=True)
class Layer:
    rope: Rope
    window: int | None  # the tokens that a query sees, its own included
    experts: Experts | None


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: tuple[Layer, ...]
    width: int
    heads: int
    shared_heads: int  # of the keys and values
    depth: int  # of a head
    context: int
    activation: str
    epsilon: float
    ties_head: bool  # whether the embedding also gives the logits
    score_scale: float
    score_cap: float
    logit_cap: float


def architecture_of(config: Config) -> Architecture:
    """Refuses what it does not understand, since a guess would give wrong answers silently."""
    kind = config.get("model_type")
    if kind == "gemma3":  # the text half of a model that also sees images
        _refuse_unknown({name: config.get(name) for name in ["quantization_config"]}, {})
        return architecture_of({**config.get("text_config", {}), "model_type": "gemma3_text"})
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(f"the architecture {kind!r} is not one of {', '.join(FAMILIES)}")
    defaults = {**COMMON, **FAMILIES[kind].defaults}
    _refuse_unknown(config, defaults)
    try:
        return _architecture(FAMILIES[kind], {**defaults, **config})
    except KeyError as error:
        raise ModelError(f"its configuration lacks {error}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ModelError(f"its configuration is not valid: {error}") from error


def _refuse_unknown(config: Config, understood: Config) -> None:
    for name, value in config.items():
        if not (name in understood or value is None or re.fullmatch(IGNORED, name) or value == NEUTRAL.get(name)):
            raise ModelError(f"the field {name!r} of its configuration is not understood")


def _architecture(family: Family, config: Config) -> Architecture:
    width, heads = size_in(config, "hidden_size"), size_in(config, "num_attention_heads")
    shared = size_in(config, "num_key_value_heads", default=heads)
    depth = size_in(config, "head_dim", default=width // heads, most=DEEPEST_HEAD)
    if heads % shared:
        raise ModelError(f"its {heads} heads cannot share {shared} key and value heads")
    count, context = size_in(config, "num_hidden_layers", most=MOST_LAYERS), size_in(config, "max_position_embeddings")
    kinds = config["layer_types"] or [SLIDING if family.slides(config, i) else FULL for i in range(count)]
    if unknown := set(kinds) - {SLIDING, FULL}:
        raise ModelError(f"the layer type {unknown.pop()!r} is not supported")
    ropes = {kind: rope_of(_rope_parameters(config, kind), depth, context) for kind in set(kinds)}
    windows = {FULL: None, SLIDING: config["sliding_window"] and size_in(config, "sliding_window")}
    # Gemma 3 ignores its field for a cap on scores.
    score_cap = 0.0 if family.head_norms else config.get("attn_logit_softcapping")
    return Architecture(
        family,
        tuple(Layer(ropes[kinds[i]], windows[kinds[i]] or None, _experts(config, i)) for i in range(count)),
        width,
        heads,
        shared,
        depth,
        context,
        activation=config["hidden_activation" if family.is_gemma else "hidden_act"],
        epsilon=float(config["rms_norm_eps"]),
        ties_head=bool(config["tie_word_embeddings"]),
        score_scale=config.get("query_pre_attn_scalar", depth) ** -0.5,
        score_cap=float(score_cap or 0),
        logit_cap=float(config.get("final_logit_softcapping") or 0),
    )


def size_in(config: Config, name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
    size = default if config.get(name) is None else config[name]
    if not isinstance(size, int) or not 0 < size <= most:
        raise ModelError(f"the field {name!r} of its configuration must be an integer from 1 to {most}, not {size!r}")
    return size


def _rope_parameters(config: Config, kind: str) -> dict[str, Any]:
    """In the form of transformers 5, which has one dictionary, or one for each type of layer."""
    given = config["rope_parameters"] or config["rope_scaling"] or {}
    is_local = kind == SLIDING and "rope_local_base_freq" in config
    if kind in given or is_local:
        given = given.get(kind) or {}
    parameters = {
        "rope_theta": config["rope_local_base_freq" if is_local else "rope_theta"],
        "partial_rotary_factor": config["partial_rotary_factor"],
        "original_max_position_embeddings": config.get("original_max_position_embeddings"),
        **given,
    }
    return {name: value for name, value in parameters.items() if value is not None}


def _experts(config: Config, layer: int) -> Experts | None:
    count = config.get("num_local_experts") or config.get("num_experts")
    if not count or layer in (config["mlp_only_layers"] or ()) or (layer + 1) % config["decoder_sparse_step"]:
        return None
    return Experts(count, size_in(config, "num_experts_per_tok", most=count), bool(config["norm_topk_prob"]))
