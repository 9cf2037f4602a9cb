"""The `com.microsoft` operators, which ONNX Runtime's optimiser, quantiser and exporters write."""

from strop.formats.onnx.operators.microsoft import (
    blocked_layout,
    blockwise,
    experts,
    fused,
    gated,
    grouped_attention,
    hashing,
    hyper_connections,
    qlinear,
    tensors,
    transformers,
)
