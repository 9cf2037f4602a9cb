"""What each ATen operator means. Importing a module registers its operators."""

from strop.formats.aten.operators import (
    activations,
    attention,
    control,
    convolution,
    creation,
    elementwise,
    fourier,
    indexing,
    linear,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
    scalars,
    shapes,
    sorting,
    special,
)
