"""Architectures of the transformers library, one or two narrow blocks deep."""

from __future__ import annotations

from typing import Any, NamedTuple


class Entry(NamedTuple):
    """`inputs` names a function of `torch_export`. A size is `step * n + extra`."""

    field: str
    inputs: str
    config: dict[str, Any]
    step: int = 1
    extra: int = 0


BLOCKS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
WORDS = BLOCKS | {"vocab_size": 100, "pad_token_id": 0}
GROUPED = WORDS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
BOTH_WAYS = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 64)]
}
T5 = {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "sr_ratios": [4, 2], "patch_sizes": [7, 3], "strides": [4, 2]}
PYRAMID |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
WINDOWS = {"embed_dim": 16, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
PATCHES = BLOCKS | {"image_size": 32, "patch_size": 8}
RESNET = STAGES | {"embedding_size": 16}
BACKBONE = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None, "num_queries": 8}
BACKBONE |= {"backbone_config": RESNET | {"model_type": "resnet", "out_features": ["stage1", "stage2"]}}
WAVES = BLOCKS | {"conv_dim": (16, 16, 16), "conv_stride": (5, 2, 2), "conv_kernel": (10, 3, 2)}
WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0}


def text(config: dict[str, Any] = WORDS, inputs: str = "tokens", **more: Any) -> Entry:
    return Entry("text", inputs, config | more, 5, -4)


def decoder(config: dict[str, Any] = GROUPED, **more: Any) -> Entry:
    return Entry("text", "cached", config | more)


def vision(config: dict[str, Any], step: int = 9, extra: int = 30, inputs: str = "image", **more: Any) -> Entry:
    return Entry("vision", inputs, config | more, step, extra)


def detector(config: dict[str, Any], step: int = 9, **more: Any) -> Entry:
    return Entry("detection", "image", config | more, step, 32)


def speech(config: dict[str, Any] = WAVES, inputs: str = "wave", **more: Any) -> Entry:
    return Entry("speech", inputs, config | more, *((331, 200) if inputs in ("wave", "mono") else (13, 8)))


MODELS = {
    "bert": text(),
    "roberta": text(),
    "distilbert": text({"vocab_size": 100, "dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 64}),
    "albert": text(embedding_size=16),
    "deberta-v2": text(relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
    "mpnet": text(),
    "convbert": text(embedding_size=32, conv_kernel_size=5),
    "roformer": text(),
    "t5": text(T5, "translation"),
    "bart": text(BOTH_WAYS, "translation", vocab_size=100),
    "gpt2": decoder({"vocab_size": 100, "n_embd": 32, "n_layer": 1, "n_head": 2}),
    "llama": decoder(),
    "gpt_neox": decoder(WORDS),
    "qwen3": decoder(),
    "vit": vision(PATCHES, inputs="interpolated"),
    "dinov2": vision(PATCHES),
    "swin": vision(WINDOWS),
    "segformer": vision(PYRAMID),
    "mobilevit": vision(
        {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8] * 6 + [16], "num_attention_heads": 2}, extra=77
    ),
    "bit": vision(RESNET, num_groups=4, global_padding="same", embedding_dynamic_padding=True),
    "resnet": vision(RESNET),
    "convnext": vision(STAGES, num_stages=2),
    "regnet": vision(RESNET, groups_width=8),
    "poolformer": vision(STAGES, num_encoder_blocks=2),
    "mobilenet_v1": vision({"depth_multiplier": 0.125}),
    "yolos": detector(BLOCKS, image_size=[32, 32], patch_size=8, num_detection_tokens=8),
    "detr": detector(BOTH_WAYS | BACKBONE),
    "wav2vec2": speech(),
    "wav2vec2-conformer": speech(conv_depthwise_kernel_size=7),
    "wavlm": speech(),
    "encodec": speech(
        {
            "hidden_size": 16,
            "num_filters": 4,
            "upsampling_ratios": [5, 4, 2],
            "num_lstm_layers": 1,
            "codebook_size": 16,
        },
        "mono",
    ),
    "speech_to_text": speech(BOTH_WAYS, "frames", conv_channels=32, input_feat_per_channel=16, vocab_size=100),
    "mobilebert": text(embedding_size=16, intra_bottleneck_size=16, num_feedforward_networks=2),
    "phi": decoder(partial_rotary_factor=0.5),
    "mobilenet_v2": vision({"depth_multiplier": 0.125}),
    "cvt": vision({"embed_dim": [16, 16, 32], "num_heads": [1, 1, 2], "depth": [1, 2, 3], "drop_path_rate": [0.0] * 3}),
    "conditional_detr": detector(BOTH_WAYS | BACKBONE),
    "hubert": speech(),
    "xlnet": text({"vocab_size": 100, "d_model": 32, "n_layer": 1, "n_head": 2, "d_head": 16, "d_inner": 64}),
    "squeezebert": text(embedding_size=32),
    "nystromformer": text(conv_kernel_size=5),
    "gemma": decoder(),
    "swinv2": vision(WINDOWS),
    "focalnet": vision(STAGES, embed_dim=16, focal_levels=[2, 2], focal_windows=[3, 3]),
    "pvt_v2": vision(PYRAMID),
    "glpn": vision(PYRAMID),
    "beit": vision(PATCHES, inputs="interpolated", use_relative_position_bias=True),
    "deformable_detr": detector(BOTH_WAYS | BACKBONE, num_feature_levels=2),
    "sew": speech(),
    "wav2vec2-bert": speech(
        BLOCKS, "frames", feature_projection_input_dim=16, conv_depthwise_kernel_size=7, mask_time_prob=0
    ),
    "data2vec-audio": speech(num_conv_pos_embeddings=2, conv_pos_kernel_size=7),
}
