"""A small model for each operator that moves, makes, finds or converts elements."""

import ml_dtypes
import numpy as np
import pytest
from tflite_models import build, const, op, random_like, tensor

F, I = np.float32, np.int32  # noqa: E741
RNG = np.random.default_rng(0)


class Fed:
    """An operand that is a graph input."""

    def __init__(self, data, dtype=None, **quantization):
        self.array = const(data, dtype).data
        self.value = tensor(self.array.dtype, self.array.shape, **quantization)


def fed(*shape, dtype=F, **quantization):
    return Fed(random_like(tensor(dtype, shape), RNG), **quantization)


def model_of(name, operands, results=F, **options):
    """The file, and its inputs."""
    outputs = [
        x if hasattr(x, "quantization") else tensor(x) for x in (results if isinstance(results, list) else [results])
    ]
    op(name, [x.value if isinstance(x, Fed) else x for x in operands], outputs, **options)
    inputs = [x for x in operands if isinstance(x, Fed)]
    return build([x.value for x in inputs], outputs), [x.array for x in inputs]


def case(name, *operands, results=F, **options):
    return pytest.param(name, operands, results, options, id=name)


Q = {"scale": 0.5, "zero_point": -7}
BOXES = np.sort(RNG.random((30, 2, 2), F), 1).reshape(30, 4)
CASES = [
    case("RESHAPE", fed(2, 6), Fed([3, -1])),
    case("RESHAPE", fed(1, 1), new_shape=[0]),
    case("SQUEEZE", fed(1, 3, 1, 2, dtype=bool), results=bool, squeeze_dims=[-2]),
    case("EXPAND_DIMS", fed(2, 3), -1),
    case("TRANSPOSE", fed(2, 3, 4, 2, 3, dtype=np.int16), [4, 0, -2, 1, 2], results=np.int16),
    case("PACK", fed(2, 3), fed(2, 3), values_count=2, axis=-1),
    case("UNPACK", fed(3, 2, dtype=I), results=[I, I], num=2, axis=-1),
    case("SPLIT", -1, fed(2, 6), results=[F] * 3, num_splits=3),
    case("SPLIT_V", fed(7, 2), [2, -1, 0], 0, results=[F] * 3, num_splits=3),
    case("TILE", fed(2, 1, 3, dtype=np.int64), [2, 3, 1], results=np.int64),
    case("BROADCAST_TO", fed(3, 1), [2, 3, 4]),
    case("BROADCAST_ARGS", Fed([3, 1]), [2, 1, 4], results=I),
    case("REVERSE_V2", fed(2, 3, 4), [1, 2]),
    case("REVERSE_SEQUENCE", fed(3, 5, 2), Fed([5, 0, 3]), seq_dim=1, batch_dim=0),
    case("PAD", fed(1, 3, 2, 3, dtype=np.int8, **Q), [[0, 0], [1, 2], [0, 1], [2, 0]], results=tensor(np.int8, **Q)),
    case("PADV2", fed(2, 3), np.int64([[1, 0], [2, 2]]), Fed([1.5])),
    case("MIRROR_PAD", fed(3, 4), [[2, 1], [0, 3]], mode="REFLECT"),
    case("MIRROR_PAD", fed(3, 4), [[3, 1], [2, 4]], mode="SYMMETRIC"),
    case("SPACE_TO_DEPTH", fed(2, 4, 6, 3), block_size=2),
    case("DEPTH_TO_SPACE", fed(2, 2, 3, 18), block_size=3),
    case(
        "SPACE_TO_BATCH_ND", fed(2, 3, 5, 2, dtype=np.int8, **Q), [2, 3], [[1, 0], [2, 2]], results=tensor(np.int8, **Q)
    ),
    case("BATCH_TO_SPACE_ND", fed(6, 4, 2), [3], [[1, 2]]),
    case("SLICE", fed(4, 5, 6), Fed([1, 0, 2]), [2, -1, 3]),
    case("SLICE", fed(4, 5, 6), Fed([1, 3, 2]), Fed([2, -1, 0])),
    case("SLICE", fed(4, 5), [1, 3], Fed([-1, 1])),
    case("STRIDED_SLICE", fed(3, 4, 5, 2), [1, 0, 0, 0], [3, 0, 0, 1], [1] * 4, ellipsis_mask=2, new_axis_mask=4),
    case("STRIDED_SLICE", fed(6, 5), Fed([1, -4]), [3, 2], [1, 1], offset=True),
    case("DYNAMIC_UPDATE_SLICE", fed(2, 6, 4), fed(1, 3, 4), Fed([1, 5, 2])),
    case("DYNAMIC_UPDATE_SLICE", fed(5, 4), fed(2, 2), Fed([-1, 1], np.int64)),
    case("GATHER", fed(2, 3, 5, 2), Fed([[4, 0], [1, 1]], np.int16), axis=2, batch_dims=1),
    case("GATHER_ND", fed(3, 4, 2, dtype=np.uint8), Fed([[[2, 3]], [[0, 1]]], np.int64), results=np.uint8),
    case("SCATTER_ND", Fed([[1], [3], [1]]), fed(3, 2), [4, 2]),
    case("SCATTER_ND", Fed([[1], [1]]), Fed([True, True]), [3], results=bool),
    case("SPARSE_TO_DENSE", Fed([[0, 1], [2, 2]]), [3, 4], fed(2), -1.0),
    case("SPARSE_TO_DENSE", Fed([0, 3]), [5], 7, 1, results=I),
    case("SEGMENT_SUM", fed(4, 3), Fed([0, 0, 1, 2])),
    *[
        case(f"UNSORTED_SEGMENT_{kind}", fed(2, 2, 3), Fed([[3, -1], [0, 3]]), 4)
        for kind in ("SUM", "PROD", "MAX", "MIN")
    ],
    *[
        case(
            "EMBEDDING_LOOKUP_SPARSE",
            Fed([1, 3, 0]),
            Fed([[0, 0], [2, 0], [2, 1]]),
            [3, 2],
            fed(3),
            fed(4, 3, 2),
            combiner=name,
        )
        for name in ("SUM", "MEAN", "SQRTN")
    ],
    case("SELECT", fed(3, dtype=bool), fed(3, 3), fed(3, 3)),
    case("SELECT_V2", fed(3, dtype=bool), fed(3, 1), fed(2, 1, 3)),
    case("WHERE", Fed([[0.0, 2.0, -1.0], [0.0, 0.0, 3.0]]), results=np.int64),
    case("TOPK_V2", Fed(RNG.integers(0, 4, (2, 9)), np.uint8), Fed(4), results=[np.uint8, np.int16]),
    case("UNIQUE", Fed([3, 1, 3, 7, 1, -2]), results=[I, np.int64], idx_out_type="INT64"),
    case("BUCKETIZE", Fed([[-5, 0], [10, 101]]), results=I, boundaries=[0, 10, 100]),
    case("SHAPE", fed(2, 0, 3), results=np.int64, out_type="INT64"),
    case("RANK", fed(2, 3), results=I),
    case("FILL", Fed([2, 3]), Fed(True), results=bool),
    case("ZEROS_LIKE", fed(2, 3, dtype=np.int64), results=np.int64),
    case("RANGE", Fed(10), Fed(2), Fed(-3), results=I),
    case("RANGE", 0.5, Fed(2.0), 0.4),
    case("ONE_HOT", Fed([[0, -1], [2, 5]]), 3, 5.0, Fed(-1.0), axis=1),
    case("MATRIX_DIAG", fed(2, 3)),
    case("MATRIX_SET_DIAG", fed(2, 4, 3), fed(2, 3)),
    case("MATRIX_SET_DIAG", fed(2, 5, dtype=I), fed(2, dtype=I), results=I),
    *[
        case("CAST", Fed(RNG.random(9) * 3 * (RNG.random(9) > 0.3), old), results=new)
        for old, new in [(F, np.uint8), (I, np.float16), (F, bool), (np.int64, np.complex64), (np.float64, np.int16)]
    ],
    case("CAST", fed(5, dtype=np.complex64)),
    case("CAST", np.arange(-8, 7).astype(ml_dtypes.int4)),
    case("BITCAST", fed(3), results=np.uint8),
    case("BITCAST", fed(3, 2, dtype=np.int16), results=np.uint32),
    case("REAL", fed(2, 3, dtype=np.complex64)),
    case("IMAG", fed(2, 3, dtype=np.complex128), results=np.float64),
    case("COMPLEX_ABS", Fed([3 + 4j, 1e30 - 1e30j, 1e-30j, 0], np.complex64)),
    case("RFFT2D", fed(2, 5, 6), [4, 8], results=np.complex64),
    case("NON_MAX_SUPPRESSION_V4", Fed(BOXES), fed(30), 20, 0.3, Fed(-0.2), results=[I, I]),
    case("NON_MAX_SUPPRESSION_V5", Fed(BOXES), Fed(RNG.random(30, F)), Fed(25), 0.6, 0.2, 0.5, results=[I, F, I]),
    case("STABLEHLO_ADD", fed(2, 3), fed(2, 3)),
    case("STABLEHLO_MULTIPLY", fed(4, dtype=I), fed(4, dtype=I), results=I),
    case("STABLEHLO_MAXIMUM", fed(4), fed(4)),
    case("STABLEHLO_MINIMUM", fed(4), fed(4)),
    case("STABLEHLO_AND", fed(4, dtype=I), fed(4, dtype=I), results=I),
    case("STABLEHLO_SHIFT_LEFT", fed(3, dtype=I), [0, 3, 9], results=I),
    case("STABLEHLO_PAD", fed(3, 4), 9.0, edge_padding_low=[1, -2], edge_padding_high=[-1, 2], interior_padding=[2, 1]),
    case("DILATE", fed(2, 3), [3, 2], Fed(-1.0)),
    case("REDUCE_WINDOW", fed(6, 7), 0.5, *np.int64([[2, 3], [2, 1], [1, 2]]), reduce_function="ADD"),
    case(
        "STABLEHLO_GATHER",
        fed(3, 4, 2),
        Fed([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]], np.int64),
        results=tensor(F, [2, 3, 2, 2]),
        offset_dims=[2, 3],
        collapsed_slice_dims=[0],
        start_index_map=[1, 0],
        index_vector_dim=2,
        slice_sizes=[1, 2, 2],
    ),
    *[
        case(
            "STABLEHLO_RNG_BIT_GENERATOR",
            Fed(state, np.uint64),
            results=[tensor(np.uint64, [len(state)]), tensor(dtype, [3, 3])],
            algorithm=name,
        )
        for name, state, dtype in [
            ("PHILOX", [2**40, 2**32 - 1], I),
            ("DEFAULT", [1, 2, 3], np.uint64),
            ("THREEFRY", [2**50 + 5, 9], I),
        ]
    ],
    *[
        case("LSH_PROJECTION", RNG.random((3, 8), F), fed(3, n, dtype=np.uint8), results=I, type="DENSE")
        for n in (1, 4, 12, 20, 40, 60, 61, 150)
    ],
    case("LSH_PROJECTION", RNG.random((3, 4), F), fed(5, dtype=I), fed(5), results=I, type="SPARSE"),
]
