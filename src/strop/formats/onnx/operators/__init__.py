"""What each ONNX operator means. Importing a module registers its operators."""

from strop.formats.onnx.operators import (
    activations,
    attention,
    control,
    convolution,
    detection,
    einsum,
    elementwise,
    indexing,
    linear,
    microsoft,
    ml,
    normalization,
    packing,
    pooling,
    qdq_groups,
    quantization,
    randomness,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    text,
    training,
)

qdq_groups.install()
