"""Every operator that does real work, alone, at a shape that it has in a well-known model.

A case gives a model's file and its inputs. Its name ends in that of the model.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from support.operator_cases import Case, build, const, op, tensor

import strop

from ort_oracle import Net  # isort: skip  (operator_cases puts the tests' helpers on the path)

rng = np.random.default_rng(0)


class Fed(NamedTuple):
    """An operand that is an input of the model. Any other is a constant."""

    array: np.ndarray


def weights(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))


def x(*shape: int) -> Fed:
    return Fed(rng.standard_normal(shape, np.float32))


def unit(*shape: int) -> Fed:
    return Fed(rng.random(shape, np.float32))


def ids(limit: int, *shape: int, dtype: Any = np.int64) -> Fed:
    return Fed(rng.integers(0, limit, shape).astype(dtype))


def codes(*shape: int, dtype: Any = np.uint8) -> np.ndarray:
    """Signed ones have 7 bits, with which ONNX Runtime's sums cannot saturate."""
    return rng.integers(*((0, 256) if dtype == np.uint8 else (-64, 64)), shape).astype(dtype)


def boxes(count: int, side: float) -> np.ndarray:
    corners = rng.uniform(0, 0.8 * side, (count, 2))
    return np.float32(np.hstack([corners, corners + rng.uniform(0.03, 0.2, (count, 2)) * side]))


def onnx(name: str, *operands: Any, outputs: int = 1, opset: int = 22, **attrs: Any) -> Case:
    net = Net(opset)
    names = [net.input(each.array) if isinstance(each, Fed) else each for each in operands]
    domain, _, name = name.rpartition(".")
    results = (net.microsoft if domain else net.node)(name, *names, outputs=outputs, **attrs)
    return net.model(results).SerializeToString(), list(net.feed.values())


def tflite(name: str, *operands: Any, types: tuple[str, ...] = ("float32",), **options: Any) -> Case:
    values = [tensor(each.array.dtype, each.array.shape) if isinstance(each, Fed) else each for each in operands]
    inputs = [value for value, each in zip(values, operands) if isinstance(each, Fed)]
    results = op(name, values, [tensor(dtype) for dtype in types], **options)
    # LiteRT hands a node to XNNPACK only if the file declares its results' shapes.
    for result, spec in zip(results, strop.load(build(inputs, results), device="reference").outputs):
        if all(isinstance(dim, int) for dim in spec.shape):
            result.type = strop.TensorType(result.dtype, spec.shape)
    return build(inputs, results), [each.array for each in operands if isinstance(each, Fed)]


def deformable(size: int) -> Case:
    operands = x(1, 64, 64, 64), weights(256, 64, size, size), x(1, 2 * size**2, 64, 64), None, x(1, size**2, 64, 64)
    return onnx("DeformConv", *operands, pads=[size // 2] * 4)


def wide_pool(name: str, shape: tuple[int, ...], size: int) -> Case:
    rank = len(shape) - 2
    return onnx(name, x(*shape), kernel_shape=[size] * rank, pads=[size // 2] * 2 * rank)


def recurrent(name: str, gates: int, steps: int, width: int) -> Case:
    matrices = [weights(2, gates * width, width) for _ in range(2)]
    return onnx(name, x(steps, 1, width), *matrices, hidden_size=width, direction="bidirectional")


def delta_rule(tokens: int, heads: int = 16, depth: int = 128) -> Case:
    q, k, v = (Fed(weights(1, tokens, heads, depth).reshape(1, tokens, -1)) for _ in range(3))
    operands = q, k, v, x(1, heads, depth, depth), Fed(-unit(1, tokens, heads).array), unit(1, tokens, heads)
    return onnx("ms.LinearAttention", *operands, outputs=2, q_num_heads=heads, kv_num_heads=heads)


def experts(tokens: int, bits: int, count: int = 16, width: int = 512, inner: int = 256) -> Case:
    attrs = {"k": 4, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    routed, shapes = (x(tokens, width), x(tokens, count)), [(count, 2 * inner, width), (count, width, inner)]
    if bits == 32:
        return onnx("ms.MoE", *routed, weights(*shapes[0]), None, weights(*shapes[1]), **attrs)
    up, down = ([codes(*shape[:2], shape[2] // 2), weights(*shape[:2], shape[2] // 32) / 9] for shape in shapes)
    return onnx("ms.QMoE", *routed, *up, None, *down, block_size=32, **attrs)


def four_bits(tokens: int, depth: int = 2048, width: int = 2048) -> Case:
    operands = x(1, tokens, depth), codes(width, depth // 32, 16), weights(width * depth // 32)
    return onnx("ms.MatMulNBits", *operands, K=depth, N=width, block_size=32, accuracy_level=4)


def tflite_four_bits(tokens: int, depth: int = 2048, width: int = 2048) -> Case:
    scales = rng.uniform(0.01, 0.02, (width, depth // 32)).astype(np.float16)
    matrix = const(rng.integers(-8, 8, (width, depth)).astype(ml_dtypes.int4), scale=scales, axis=1, block_size=32)
    return tflite("FULLY_CONNECTED", x(tokens, depth), matrix, None)


def cached_attention(new: int, past: int) -> Case:
    operands = [x(1, new, heads * 64) for heads in (14, 2, 2)] + [x(1, 2, past, 64), x(1, 2, past, 64)]
    lengths = Fed(np.int32([past + new - 1])), Fed(np.array(past + new, np.int32))
    return onnx("ms.GroupQueryAttention", *operands, *lengths, outputs=3, num_heads=14, kv_num_heads=2)


def regions(name: str, **attrs: Any) -> Case:
    image, corners = x(1, 256, 50, 50), boxes(100, 50)
    if name == "RoiAlign":
        return onnx(name, image, Fed(corners), ids(1, 100), opset=17, **attrs)
    return onnx(name, image, Fed(np.pad(corners, [(0, 0), (1, 0)])), opset=17, **attrs)


def unpool() -> Case:
    cells = np.arange(64 * 112 * 112).reshape(1, 64, 112, 112)[:, :, ::2, ::2]
    return onnx("MaxUnpool", x(1, 64, 56, 56), Fed(cells.copy()), kernel_shape=[2, 2], strides=[2, 2])


def resize(shape: tuple[int, ...], factor: float, mode: str, **attrs: Any) -> Case:
    return onnx("Resize", x(*shape), None, np.float32([1, 1, factor, factor]), mode=mode, **attrs)


SCALE, ZERO = np.float32(0.05), np.uint8(128)
SAME = {"stride_w": 1, "stride_h": 1, "padding": "SAME"}

ONNX: dict[str, Callable[[], Case]] = {
    # Products
    "conv1d_whisper": lambda: onnx("Conv", x(1, 80, 3000), weights(384, 80, 3), pads=[1, 1]),
    "conv3d_unet": lambda: onnx("Conv", x(1, 16, 16, 32, 32), weights(32, 16, 3, 3, 3), pads=[1] * 6),
    "grouped_conv_resnext": lambda: onnx("Conv", x(1, 256, 28, 28), weights(256, 8, 3, 3), group=32, pads=[1] * 4),
    "transposed_conv_hifigan": lambda: onnx("ConvTranspose", x(1, 256, 200), weights(256, 128, 16), strides=[8]),
    **{f"deform_conv{size}_birefnet": partial(deformable, size) for size in (1, 3, 7)},
    "gemm_resnet": lambda: onnx("Gemm", x(1, 2048), weights(1000, 2048), weights(1000), transB=1),
    "einsum_maskformer": lambda: onnx("Einsum", x(1, 100, 256), x(1, 256, 64, 64), equation="bqc,bchw->bqhw"),
    "matmul_integer_bert": lambda: onnx("MatMulInteger", Fed(codes(128, 768)), codes(768, 768, dtype=np.int8), ZERO),
    "conv_integer_resnet": lambda: onnx("ConvInteger", Fed(codes(1, 64, 56, 56)), codes(64, 64, 3, 3), ZERO, ZERO),
    **{f"four_bits{tokens}_llama": partial(four_bits, tokens) for tokens in (1, 64)},
    **{f"experts{n}_{bits}_bits_granite": partial(experts, n, bits) for n in (1, 64) for bits in (32, 4)},
    "cdist_neighbours": lambda: onnx("ms.CDist", x(100, 64), weights(5000, 64), metric="euclidean"),
    "det_tracker": lambda: onnx("Det", x(1000, 4, 4)),
    # Sequences
    "lstm_crnn": partial(recurrent, "LSTM", 4, 40, 256),
    "gru_deepfilter": partial(recurrent, "GRU", 3, 100, 256),
    "rnn_tagger": partial(recurrent, "RNN", 1, 50, 128),
    "attention_vit": lambda: onnx("Attention", *[x(1, 12, 197, 64) for _ in "qkv"], opset=23),
    **{f"cached_attention{new}_qwen": partial(cached_attention, new, 512) for new in (1, 64)},
    **{f"linear_attention{tokens}_qwen": partial(delta_rule, tokens) for tokens in (1, 8, 128)},
    "causal_conv_qwen": lambda: onnx("ms.CausalConvWithState", x(1, 6144, 64), weights(6144, 1, 4), outputs=2),
    "rotary_llama": lambda: onnx("RotaryEmbedding", x(1, 32, 128, 64), x(1, 128, 32), x(1, 128, 32), opset=23),
    "stft_whisper": lambda: onnx("STFT", x(1, 48000, 1), np.array(160), np.float32(np.hanning(400))),
    "dft_lama": lambda: onnx("DFT", x(192, 64, 64, 2)),
    "cumsum_top_p": lambda: onnx("CumSum", unit(1, 50257), np.array(1)),
    # Norms and activations
    "batch_norm_densenet": lambda: onnx("BatchNormalization", x(1, 256, 28, 28), *abs(weights(4, 256))),
    "instance_norm_style": lambda: onnx("InstanceNormalization", x(1, 64, 112, 112), *weights(2, 64)),
    "group_norm_diffusion": lambda: onnx("GroupNormalization", x(1, 320, 32, 32), *weights(2, 320), num_groups=32),
    "rms_norm_llama": lambda: onnx("RMSNormalization", x(128, 2048), weights(2048), opset=23),
    "skip_norm_bert": lambda: onnx("ms.SkipLayerNormalization", x(1, 128, 768), x(1, 128, 768), *weights(2, 768)),
    "lp_norm_minilm": lambda: onnx("LpNormalization", x(256, 384)),
    "lrn_googlenet": lambda: onnx("LRN", x(1, 64, 56, 56), size=5),
    "softmax_deeplab": lambda: onnx("Softmax", x(1, 21, 128, 128), axis=1),
    "log_softmax_wav2vec": lambda: onnx("LogSoftmax", x(500, 32)),
    "hardmax_tagger": lambda: onnx("Hardmax", x(128, 1000)),
    **{
        f"{name.lower()}_yolo": lambda name=name: onnx(name, unit(1, 64, 80, 80))
        for name in ("Erf", "Exp", "Log", "Mish", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")
    },
    "pow_gpt2": lambda: onnx("Pow", x(128, 3072), np.float32(3)),
    "prelu_arcface": lambda: onnx("PRelu", x(1, 64, 112, 112), weights(64, 1, 1)),
    "where_bert": lambda: onnx("Where", ids(2, 1, 1, 128, 128, dtype=bool), x(1, 12, 128, 128), np.float32(-1e4)),
    "cast_llama": lambda: onnx("Cast", x(128, 2048), to=10),
    "quantize_resnet": lambda: onnx("QuantizeLinear", x(1, 3, 224, 224), SCALE, ZERO),
    "dynamic_quantize_bert": lambda: onnx("DynamicQuantizeLinear", x(128, 3072), outputs=3),
    # Pools and reductions
    "max_pool31_mask": partial(wide_pool, "MaxPool", (1, 1, 512, 512), 31),
    "max_pool9_superpoint": partial(wide_pool, "MaxPool", (1, 1, 480, 640), 9),
    "max_pool15_heatmap": partial(wide_pool, "MaxPool", (1, 17, 128, 128), 15),
    "max_pool101_audio": partial(wide_pool, "MaxPool", (1, 32, 8000), 101),
    "max_pool5_yolo": partial(wide_pool, "MaxPool", (1, 256, 20, 20), 5),
    "max_pool3_centernet": partial(wide_pool, "MaxPool", (1, 80, 128, 128), 3),
    "average_pool31_mask": partial(wide_pool, "AveragePool", (1, 1, 352, 352), 31),
    "average_pool3_inception": partial(wide_pool, "AveragePool", (1, 192, 35, 35), 3),
    "argmax_pool_segnet": lambda: onnx("MaxPool", x(1, 64, 112, 112), outputs=2, kernel_shape=[2, 2], strides=[2, 2]),
    "max_unpool_segnet": unpool,
    "global_pool_resnet": lambda: onnx("GlobalAveragePool", x(1, 2048, 7, 7)),
    "lp_pool_facenet": lambda: onnx("LpPool", x(1, 256, 28, 28), kernel_shape=[3, 3]),
    "argmax_gpt2": lambda: onnx("ArgMax", x(1, 50257), axis=1),
    "argmax_deeplab": lambda: onnx("ArgMax", x(1, 21, 256, 256), axis=1),
    "reduce_max_pointnet": lambda: onnx("ReduceMax", x(1, 1024, 1024), [2]),
    "log_sum_exp_superglue": lambda: onnx("ReduceLogSumExp", x(1, 512, 512), [1]),
    # Sorting and selecting
    "sort_top_p": lambda: onnx("TopK", Fed(np.float32(rng.permutation(50257))), [50257], outputs=2),
    "top50_gpt2": lambda: onnx("TopK", x(1, 50257), [50], outputs=2),
    "top300_detr": lambda: onnx("TopK", x(1, 8400), [300], outputs=2),
    "top20_dgcnn": lambda: onnx("TopK", x(1024, 1024), [20], outputs=2),
    "unique_voxels": lambda: onnx("Unique", ids(5000, 200000), outputs=4),
    "nonzero_mask": lambda: onnx("NonZero", ids(2, 480, 640, dtype=bool)),
    "compress_yolo": lambda: onnx("Compress", x(8400, 84), ids(2, 8400, dtype=bool), axis=0),
    "suppression_yolo": lambda: onnx(
        "NonMaxSuppression", Fed(boxes(8400, 640)[None]), unit(1, 1, 8400), [100], np.float32([0.45]), np.float32([0.9])
    ),
    "gather_bert": lambda: onnx("Gather", weights(8000, 768), ids(8000, 1, 128)),
    "gather_nd_pillars": lambda: onnx("GatherND", x(128, 128, 64), ids(128, 6000, 2)),
    "scatter_nd_pillars": lambda: onnx("ScatterND", x(128, 128, 64), ids(128, 6000, 2), x(6000, 64), reduction="add"),
    "scatter_add_gnn": lambda: onnx("ScatterElements", x(2708, 16), ids(2708, 9000, 16), x(9000, 16), reduction="add"),
    "one_hot_deeplab": lambda: onnx("OneHot", ids(21, 128, 128), np.array(21), np.float32([0, 1])),
    "trilu_gpt2": lambda: onnx("Trilu", x(512, 512)),
    "reverse_sequence_tagger": lambda: onnx("ReverseSequence", x(100, 16, 256), ids(100, 16)),
    # Sampling and moving
    "nearest_yolo": partial(resize, (1, 128, 40, 40), 2, "nearest"),
    "linear_deeplab": partial(resize, (1, 21, 65, 65), 4, "linear"),
    "cubic_dino": partial(resize, (1, 384, 37, 37), 0.5, "cubic"),
    "antialias_clip": partial(resize, (1, 3, 640, 640), 0.35, "linear", antialias=1),
    "grid_sample_detr": lambda: onnx("GridSample", x(8, 32, 80, 80), unit(8, 300, 4, 2)),
    "grid_sample_rife": lambda: onnx("GridSample", x(1, 3, 256, 448), unit(1, 256, 448, 2)),
    "roi_align_rcnn": partial(regions, "RoiAlign", output_height=7, output_width=7, sampling_ratio=2),
    "roi_pool_rcnn": partial(regions, "MaxRoiPool", pooled_shape=[7, 7]),
    "col2im_volo": lambda: onnx("Col2Im", x(1, 192 * 9, 196), [28, 28], [3, 3], pads=[1] * 4, strides=[2, 2]),
    "col2im_istft": lambda: onnx("Col2Im", x(1, 1024, 200), [1, 199 * 256 + 1024], [1, 1024], strides=[1, 256]),
    "col2im_patches": lambda: onnx("Col2Im", x(1, 3 * 49, 122 * 122), [128, 128], [7, 7]),
    "depth_to_space_esrgan": lambda: onnx("DepthToSpace", x(1, 48, 128, 128), blocksize=4, mode="CRD"),
    "space_to_depth_yolo": lambda: onnx("SpaceToDepth", x(1, 3, 640, 640), blocksize=2),
    "reflect_pad_style": lambda: onnx("Pad", x(1, 64, 112, 112), [0, 0, 1, 1] * 2, mode="reflect"),
    "tile_pointnet": lambda: onnx("Tile", x(1, 1024, 1), [1, 1, 1024]),
    "split_bert": lambda: onnx("Split", x(128, 2304), outputs=3, num_outputs=3, axis=1),
}
TFLITE: dict[str, Callable[[], Case]] = {
    **{f"four_bits{tokens}_gemma": partial(tflite_four_bits, tokens) for tokens in (1, 64)},
    "batch_matmul_bert": lambda: tflite("BATCH_MATMUL", x(12, 128, 64), x(12, 64, 128)),
    "transposed_conv_unet": lambda: tflite(
        "TRANSPOSE_CONV", [1, 64, 64, 32], weights(32, 4, 4, 64), x(1, 32, 32, 64), stride_w=2, stride_h=2
    ),
    "max_pool7_movenet": lambda: tflite("MAX_POOL_2D", x(1, 64, 64, 17), filter_width=7, filter_height=7, **SAME),
    "l2_norm_facenet": lambda: tflite("L2_NORMALIZATION", x(64, 512)),
    "log_softmax_speech": lambda: tflite("LOG_SOFTMAX", x(100, 1024)),
    "prelu_facemesh": lambda: tflite("PRELU", x(1, 96, 96, 16), weights(1, 1, 16)),
    "hard_swish_mobilenet": lambda: tflite("HARD_SWISH", x(1, 112, 112, 16)),
    "nearest_efficientdet": lambda: tflite("RESIZE_NEAREST_NEIGHBOR", x(1, 20, 20, 64), [40, 40]),
    "mirror_pad_style": lambda: tflite("MIRROR_PAD", x(1, 96, 96, 32), [[0, 0], [1, 1], [1, 1], [0, 0]]),
    "depth_to_space_esrgan": lambda: tflite("DEPTH_TO_SPACE", x(1, 128, 128, 48), block_size=4),
    "top100_centernet": lambda: tflite("TOPK_V2", x(1, 36000), 100, types=("float32", "int32")),
    "unique_ranker": lambda: tflite(
        "UNIQUE", ids(500, 4096, dtype=np.int32), types=("int32",) * 2, idx_out_type="INT32"
    ),
    "cumsum_speech": lambda: tflite("CUMSUM", x(100, 256), 0),
    "gather_nd_movenet": lambda: tflite("GATHER_ND", x(48, 48, 34), ids(48, 17, 2, dtype=np.int32)),
    "rfft_yamnet": lambda: tflite("RFFT2D", x(96, 1, 512), [1, 512], types=("complex64",)),
}
CASES = {f"{name}.onnx": case for name, case in ONNX.items()} | {
    f"{name}.tflite": case for name, case in TFLITE.items()
}
