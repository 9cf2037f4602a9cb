"""The operators and features of ONNX Runtime that strop refuses, each with the reason that users are given.

docs/operators.md lists these, and a suite checks that everything else in ONNX Runtime's registry is supported.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strop.errors import ModelError

PREFIX = "onnx.com.microsoft."
WHOLE_SEARCH = "it is a whole search for text; export the encoder and decoder apart, or use strop.Decoder"
STEP_OF_SEARCH = "it serves ONNX Runtime's own search for text, which strop.Decoder and strop.Transcriber replace"
RAGGED = "it packs several requests into one tensor for a GPU server; export with a batch axis instead"
IN_HOUSE = "no public exporter writes it"
GPU_ONLY = "ONNX Runtime implements it only on GPUs"

OPERATORS = {
    **dict.fromkeys(["BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"], WHOLE_SEARCH),
    **dict.fromkeys(["BifurcationDetector", "DecoderMaskedMultiHeadAttention", "DynamicTimeWarping"], STEP_OF_SEARCH),
    **dict.fromkeys(["VarlenCausalConvWithState", "VarlenNGramHashMapping"], RAGGED),
    **dict.fromkeys(["AttnLSTM", "MaxpoolWithMask", "SampleOp", "WordConvEmbedding"], IN_HOUSE),
    "MatMulFpQ4": "MatMulNBits has replaced it; quantise the model again",
    "SparseAttention": "only exports of Phi-3-small for GPUs have it",
    "SparseToDenseMatMul": "strop takes dense tensors only",
}


@dataclass(frozen=True)
class Feature:
    """Part of an operator: `attributes` with the one value of each that is accepted, and `inputs` by position."""

    reason: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[int, str] = field(default_factory=dict)


_ROTARY = {"do_rotary": 0, "rotary_embedding_dim": 0}
_CUDA_CONVOLUTION = {
    "state_update_capacity": 0, "state_channels_last": -1, "state_length": 0, "input_channel_offset": 0,
    "input_channels": 0, "state_window": 0,
}  # fmt: skip
_FLOAT_EXPERTS = ("fc1_global_scale", "fc2_global_scale", "fc1_act_scale", "fc2_act_scale")

FEATURES = {
    "Attention": [
        Feature(GPU_ONLY, _ROTARY),
        Feature(STEP_OF_SEARCH, {"past_present_share_buffer": 0}, {6: "past_sequence_length"}),
    ],
    "QAttention": [Feature(GPU_ONLY, {"do_rotary": 0, "past_present_share_buffer": 0})],
    "MultiHeadAttention": [Feature(STEP_OF_SEARCH, inputs={8: "past_sequence_length", 9: "cache_indirection"})],
    "GroupQueryAttention": [
        Feature("it is an option of the exporter; leave the cache at full length", {"sliding_window_cache": 0})
    ],
    "RotaryEmbedding": [Feature(RAGGED, {"is_packed_batching": 0})],
    "MRotaryEmbedding": [Feature(RAGGED, {"is_packed_batching": 0})],
    "LinearAttention": [Feature(GPU_ONLY, {"state_window": 0})],
    "CausalConvWithState": [Feature(GPU_ONLY, _CUDA_CONVOLUTION | {"ndim": 1})],
    "GatedDeltaNet": [
        Feature(RAGGED, inputs={3: "cu_seqlens"}),
        Feature(STEP_OF_SEARCH, {"state_update_capacity": 0}, {9: "capture_count", 10: "state_update_active"}),
    ],
    "GatedAdd": [Feature(GPU_ONLY, inputs={3: "gate_weight"})],
    "MatMulNBits": [Feature("its weights are packed for a GPU", {"weight_prepacked": 0})],
    "MoE": [Feature(GPU_ONLY, {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0})],
    "QMoE": [
        Feature(
            GPU_ONLY,
            {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0, "quant_type": "int"},
            dict(enumerate([*_FLOAT_EXPERTS, "fc1_act_block_scale", "fc2_act_block_scale"], 15)),
        )
    ],
}


def remedies(operators: Sequence[str]) -> list[str]:
    """For each of these operators that is refused on purpose, the reason."""
    names = [op.removeprefix(PREFIX) for op in dict.fromkeys(operators) if op.startswith(PREFIX)]
    return [f"{name}: {OPERATORS[name]}" for name in names if name in OPERATORS]


def accepted(op: str, attrs: Mapping[str, Any], inputs: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
    """A node's attributes and inputs without those of refused features. Raises `ModelError` if it uses one."""
    attrs, refused = dict(attrs), set[int]()
    for feature in FEATURES.get(op.removeprefix(PREFIX), ()):
        for name, default in feature.attributes.items():
            if (given := attrs.pop(name, default)) != default:
                raise ModelError(f"the attribute {name}={given!r} is not supported: {feature.reason}")
        for position, name in feature.inputs.items():
            if position < len(inputs) and inputs[position] is not None:
                raise ModelError(f"the input {name} is not supported: {feature.reason}")
        refused.update(feature.inputs)
    return attrs, [x for position, x in enumerate(inputs) if position not in refused]
