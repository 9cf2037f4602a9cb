"""The families of encoder-decoder models, as a table of what differs among them, and their sizes from `config.json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from strop.generation.checkpoints.architecture import DEEPEST_HEAD, MOST_LAYERS, size_in
from strop.generation.checkpoints.families import Config

SIDES = ("encoder", "decoder")
MOST_POSITIONS = 1 << 20


@dataclass(frozen=True)
class Family:
    """`names` has those of its layers. With a last norm, each branch starts with a norm; else each sum ends in one."""

    names: Mapping[str, str]
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "out_proj")
    is_t5: bool = False  # norms take no mean off, scores are not scaled, and distances bias them in place of positions
    has_sinusoids: bool = False  # whether the embedding of positions is a formula
    first_position: int = 0  # the row of that embedding for position 0


BART_NAMES = {
    "self": "{side}.layers.{i}.self_attn",
    "self_norm": "{side}.layers.{i}.self_attn_layer_norm",
    "cross": "{side}.layers.{i}.encoder_attn",
    "cross_norm": "{side}.layers.{i}.encoder_attn_layer_norm",
    "up": "{side}.layers.{i}.fc1",
    "down": "{side}.layers.{i}.fc2",
    "feed_norm": "{side}.layers.{i}.final_layer_norm",
}
T5_NAMES = {
    "self": "{side}.block.{i}.layer.0.SelfAttention",
    "self_norm": "{side}.block.{i}.layer.0.layer_norm",
    "cross": "{side}.block.{i}.layer.1.EncDecAttention",
    "cross_norm": "{side}.block.{i}.layer.1.layer_norm",
    "up": "{side}.block.{i}.layer.{last}.DenseReluDense.wi",
    "down": "{side}.block.{i}.layer.{last}.DenseReluDense.wo",
    "feed_norm": "{side}.block.{i}.layer.{last}.layer_norm",
    "last_norm": "{side}.final_layer_norm",
}
T5 = Family(T5_NAMES, ("q", "k", "v", "o"), is_t5=True)
FAMILIES = {
    "t5": T5,
    "mt5": T5,
    "bart": Family({**BART_NAMES, "first_norm": "{side}.layernorm_embedding"}, first_position=2),
    "marian": Family(BART_NAMES, has_sinusoids=True),
    "whisper": Family({**BART_NAMES, "last_norm": "{side}.layer_norm"}),
}


class Side(NamedTuple):
    layers: int
    heads: int
    depth: int  # of a head


@dataclass(frozen=True)
class EncoderDecoder:
    family: Family
    sides: Mapping[str, Side]
    width: int
    activation: str
    epsilon: float = 1e-5
    source_limit: int | None = None  # the encoder's positions
    context: int | None = None  # the decoder's
    mels: int | None = None  # if the source is a spectrogram
    scales_embedding: bool = False  # by the root of the width
    scales_result: bool = False  # by its inverse
    farthest: int = 0  # the distance from which T5's bias stays the same


def sizes_of(config: Config) -> EncoderDecoder:
    family, width = FAMILIES[config["model_type"]], size_in(config, "d_model")
    if family.is_t5:
        return _t5_sizes(config, width)
    sides = {}
    for side in SIDES:
        heads = size_in(config, f"{side}_attention_heads", most=width)
        sides[side] = Side(size_in(config, f"{side}_layers", most=MOST_LAYERS), heads, width // heads)
    hears = config["model_type"] == "whisper"
    limits = ["max_source_positions", "max_target_positions"] if hears else ["max_position_embeddings"] * 2
    source_limit, context = (size_in(config, name, most=MOST_POSITIONS) for name in limits)
    return EncoderDecoder(
        family,
        sides,
        width,
        config.get("activation_function", "gelu"),
        source_limit=source_limit,
        context=context,
        mels=size_in(config, "num_mel_bins") if hears else None,
        scales_embedding=not hears and bool(config.get("scale_embedding")),
    )


def _t5_sizes(config: Config, width: int) -> EncoderDecoder:
    heads, depth = size_in(config, "num_heads"), size_in(config, "d_kv", most=DEEPEST_HEAD)
    count = size_in(config, "num_layers", most=MOST_LAYERS)
    counts = count, size_in(config, "num_decoder_layers", default=count, most=MOST_LAYERS)
    is_first = config["model_type"] == "t5"
    kind = str(config.get("feed_forward_proj", "relu" if is_first else "gated-gelu"))
    return EncoderDecoder(
        T5,
        {side: Side(layers, heads, depth) for side, layers in zip(SIDES, counts)},
        width,
        "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        config.get("layer_norm_epsilon", 1e-6),
        scales_result=config.get("scale_decoder_outputs", config.get("tie_word_embeddings", is_first)),
        farthest=size_in(config, "relative_attention_max_distance", default=128, most=MOST_POSITIONS),
    )
