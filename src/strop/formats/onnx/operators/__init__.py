"""What each ONNX operator means. Importing a module registers its operators."""

from strop.formats.onnx.operators import (
    activations,
    attention,
    control,
    convolution,
    detection,
    einsum,
    elementwise,
    gguf,
    indexing,
    linear,
    microsoft,
    normalization,
    packing,
    pooling,
    qdq_groups,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    training,
)

qdq_groups.install()
