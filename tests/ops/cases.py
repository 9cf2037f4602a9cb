"""A call of each operator, with an oracle that takes the same tensors.

Axes of length N, H and W are the ones that the tests also make symbolic, so fixed sizes avoid those numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ops import oracles
from ops.oracles import nchw, nhwc, on_floats, ort
from scipy import special

N, H, W = 2, 12, 10
SYMBOLS = {N: "n", H: "h", W: "w"}
rng = np.random.default_rng(7)


@dataclass
class Case:
    name: str
    oracle: Callable
    tensors: tuple
    attrs: dict


CASES = []


def case(name, oracle, *tensors, **attrs):
    CASES.append(Case(name, oracle, tensors, attrs))


def words(text):
    return text.split()


def floats(*shape, low=-3.0, high=3.0):
    return rng.uniform(low, high, shape).astype(np.float32)


def integers(*shape, low=0, high=100):
    return rng.integers(low, high, shape, np.int32)


def same_type(function):
    return lambda x, *rest: np.asarray(function(x, *rest)).astype(x.dtype)


x, y, row = floats(N, 3, W), floats(N, 3, W), floats(W)
unit, positive, divisor = floats(N, W, low=-0.9, high=0.9), floats(N, W, low=1.1), floats(W, low=1) * np.sign(row)
halves, mask = integers(N, 3, W, low=-4, high=5).astype(np.float32) / 2, floats(3, W) > 0
picture, volume = floats(N, 4, H, W), floats(N, 4, 5, H, W)

for name in words("abs ceil cos cosh exp expm1 floor negative sin sinh square tanh trunc asinh atan"):
    case(name, getattr(np, name), x)
for name in words("acos asin atanh tan"):
    case(name, getattr(np, name), unit)
for name in words("acosh log log1p sqrt"):
    case(name, getattr(np, name), positive)
case("sign", np.sign, halves)
case("erf", special.erf, x)
case("rsqrt", lambda x: x**-0.5, positive)
case("round", lambda x: np.copysign(np.floor(abs(x) + 0.5), x), halves)
case("isnan_bool", np.isnan, np.where(mask, np.float32("nan"), x))

case("clip", lambda x: np.clip(x, -1, 2), x, low=-1, high=2)
case("elu", lambda x: ort("Elu", x), x)
case("gelu", same_type(lambda x: x * special.ndtr(x)), x)
case("hard_sigmoid", lambda x: ort("HardSigmoid", x), x)
case("hard_swish", lambda x: ort("HardSwish", x), x * 2)
case("leaky_relu", lambda x: ort("LeakyRelu", x, alpha=0.2), x, alpha=0.2)
case("prelu", lambda x, slope: ort("PRelu", x, slope[:, None]), x, floats(3))
case("relu", lambda x: np.maximum(x, 0), x)
case("relu1", lambda x: np.clip(x, 0, 1), x)
case("relu6", lambda x: np.clip(x, 0, 6), x * 3)
case("relun", lambda x: np.clip(x, 0, 2), x, n=2)
case("sigmoid", special.expit, x)
case("softplus", lambda x: np.logaddexp(x, 0), x * 40)
case("softrelu", lambda x: np.logaddexp(np.clip(x, -2, 2), 0), x, n=2)
case("softsign", lambda x: ort("Softsign", x), x)
case("threshold_relu", lambda x: on_floats("ThresholdedRelu", x), halves, n=1)
case("softmax", lambda x: special.softmax(x, -1), x * 30)
case("softmax", lambda x: special.softmax(x, 1), x, axis=1)
case("log_softmax", lambda x: special.log_softmax(x, 1), x, axis=1)
case("where_softmax", lambda mask, x: special.softmax(np.where(mask, -np.inf, x), -1), mask, x)

for name, oracle in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "maximum": np.maximum}.items():
    case(name, oracle, x, row)
case("minimum", np.minimum, x, y)
case("div", same_type(np.divide), x, divisor)
case("floor_divide", same_type(lambda a, b: np.floor(a / b)), x, divisor)
case("floor_mod", np.mod, x, divisor)
case("mod", np.fmod, x, divisor)
case("power", np.power, positive, floats(W, low=0))
for name in words("equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"):
    case(name, getattr(np, name), halves, halves[0, 0])
case("logical_not", np.logical_not, halves)
case("where", np.where, mask, x, row)
case("select", np.where, mask, x[0], y[0])
for name, oracle in {"and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor}.items():
    case(name, oracle, integers(N, W), integers(W))
case("not_", np.invert, integers(N, W))
case("cast", lambda x: x.astype(np.int16), x, dtype=np.int16)
case("data_convert", lambda x: np.rint(x).clip(0, 255).astype(np.uint8), halves * 201, dtype=np.uint8)


def conv(limits=(-np.inf, None), op="Conv", **attrs):
    return lambda *tensors: np.clip(on_floats(op, *tensors, **attrs), *limits).astype(tensors[0].dtype)


def deconv(**attrs):
    return conv(op="ConvTranspose", **attrs)


bias, signal = floats(8), floats(N, 4, W)
for suffix, limits in {"": (-np.inf, None), "_relu": (0, None), "_relu6": (0, 6)}.items():
    oracle = conv(limits, strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2])
    attrs = {"stride": (2, 1), "padding": ((1, 2), (0, 1)), "dilation": (1, 2)}
    case(f"conv2d{suffix}", oracle, picture, floats(8, 4, 3, 3), bias, **attrs)
    oracle = conv(limits, group=4, auto_pad="SAME_UPPER", strides=[2, 2])
    case(f"depthwise_conv2d{suffix}", oracle, picture, floats(8, 1, 3, 3), bias, stride=2, padding="same")
case("conv2d", lambda x, w: nhwc(conv()(nchw(x), nchw(w))), nhwc(picture), floats(5, 3, 1, 4), layout="NHWC")
case(
    "depthwise_conv2d",
    lambda x, w: nhwc(conv(group=4)(nchw(x), w.transpose(3, 0, 1, 2))),
    *(nhwc(picture), floats(1, 3, 3, 8)),
    layout="NHWC",
)
case("group_conv2d", conv(group=3), floats(N, 9, H, W), floats(6, 3, 3, 3), floats(6))
case("group_conv2d_relu", conv((0, None), group=3), floats(N, 9, H, W), floats(6, 3, 1, 3), groups=3)
case("conv1d", conv(strides=[2], pads=[1, 1]), signal, floats(8, 4, 3), bias, stride=2, padding=1)
case("depthwise_conv1d", conv(group=4, dilations=[2]), signal, floats(8, 1, 3), bias, dilation=2)
case("conv3d", conv(strides=[2] * 3, pads=[1] * 6), volume, floats(8, 4, 3, 1, 3), bias, stride=2, padding=1)
oracle = deconv(strides=[2, 2], pads=[1] * 4, output_padding=[1, 0])
case("deconv2d", oracle, picture, floats(4, 8, 3, 4), bias, stride=2, padding=1, output_padding=(1, 0))
case("deconv2d", deconv(strides=[3, 3], group=2), floats(N, 6, H, W), floats(6, 4, 3, 4), bias, stride=3, groups=2)
case("deconv3d", deconv(strides=[2, 1, 2]), volume, floats(4, 3, 3, 1, 3), stride=(2, 1, 2))
case("depthwise_deconv2d", deconv(strides=[2, 2], group=4), picture, floats(4, 1, 3, 3), floats(4), stride=2)
case("fullyconnected", lambda x, w, b: x @ w.T + b, x, floats(8, W), bias)
case("fullyconnected_relu", lambda x, w, b: np.maximum(x @ w.T + b, 0), unit, floats(8, W), bias)
case("matmul", np.matmul, x, floats(W, 5))
case("matmul", np.matmul, x, row)
case("matmul", lambda a, b: a @ b.mT, x, y, transpose_b=True)


def pool(op, axes, **attrs):
    return lambda x: on_floats(op, x, kernel_shape=[3] * axes, strides=[2] * axes, pads=[1] * 2 * axes, **attrs)


def positions(x):
    return oracles.pool_positions(x, 3, 2, 1)


def l2pool(x):
    return nhwc(oracles.pool(nchw(x), 3, 2, 1, lambda cells, *_: np.sqrt((cells**2).mean((2, 3)))))


window, ties = {"size": 3, "stride": 2, "padding": 1}, np.round(picture) - 4
case("avgpool2d", pool("AveragePool", 2, ceil_mode=1), picture, **window, ceil_mode=True)
case("avgpool3d", pool("AveragePool", 3, count_include_pad=1), volume, **window, count_include_pad=True)
case("maxpool2d", pool("MaxPool", 2), picture, **window)
case("maxpool3d", pool("MaxPool", 3), volume, **window)
case("global_avgpool2d", lambda x: x.mean((2, 3), keepdims=True), picture)
case("global_avgpool3d", lambda x: x.mean((2, 3, 4), keepdims=True), volume)
case("global_maxpool2d", lambda x: x.max((2, 3), keepdims=True), picture)
case("l2pool", l2pool, nhwc(picture), **window)
case("maxpool2d_locat", positions, ties, **window)
case("pool_with_argmax", lambda x: (pool("MaxPool", 2)(x), positions(x)), ties, **window)
case("unpooling", lambda *args: oracles.unpool(*args, (9, 11)), picture, integers(N, 4, H, W, high=120), size=(9, 11))

case(
    "batch_normalization",
    lambda x, mean, variance, gamma, beta: (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta,
    *(x, row, positive[0], floats(W), floats(W)),
)
case("l2_normalization", lambda x: x / np.sqrt((x * x).sum(-1, keepdims=True) + 0.5), x, epsilon=0.5)
case("layer_norm", lambda *tensors: ort("LayerNormalization", *tensors, axis=1), x, y[0], y[1], axis=1)
case("rms_norm", lambda x, gamma: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gamma, x, row)
case(
    "lrn", lambda x: ort("LRN", x, size=3, bias=2.0, alpha=0.5, beta=0.6), picture, range=3, bias=2, alpha=0.5, beta=0.6
)

for name in words("sum mean max min prod"):
    reducer = same_type(getattr(np, name))
    case(name, lambda x, reducer=reducer: reducer(x, (0, 1))[None, None], x, axis=(0, -2), keepdims=True)
    case(f"reduce_{name}", lambda x, reducer=reducer: reducer(x, 1), x, axis=1)
case("reduce_max", np.max, x, axis=-1)
case("reduce_logsumexp", lambda x: special.logsumexp(x, 2), x * 50, axis=2)
case("all", lambda x: x.all(1), halves, axis=1)
case("any", lambda x: x.any(0), np.trunc(halves), axis=0)
case("argmax", lambda x: x.argmax(2).astype(np.int32), halves, axis=2)
case("argmin", lambda x: x.argmin().astype(np.int32), halves)
case("cumsum", lambda x: x.cumsum(2, x.dtype), x, axis=2)
case("cumprod", lambda x: np.insert(x[:, :-1], 0, 1, 1).cumprod(1, x.dtype), halves, axis=1, exclusive=True)
case("topk", lambda x: (-np.sort(-x)[..., :4], np.argsort(-x, kind="stable")[..., :4].astype(np.int32)), halves, k=4)

ids = np.int32([0, 0, 0, 1, 3, 3, 3, 3, 4, 4, 4, 4])
for name, empty in {"sum": 0, "mean": 0, "prod": 1}.items():
    oracle = lambda *args, name=name, empty=empty: oracles.segments(*args, 6, getattr(np, name), empty)  # noqa: E731
    case(f"segment_{name}", oracle, floats(H, 3), ids, num_segments=6)
for name in ("max", "min"):
    oracle = lambda *args, name=name: oracles.segments(*args, 3, getattr(np, name), None)  # noqa: E731
    case(f"segment_{name}", oracle, floats(H, 3), rng.permutation(H) % 3, num_segments=3, unsorted=True)

case("broadcast_to", lambda x: np.broadcast_to(x, (4, 3, 5)), floats(3, 1), shape=(4, 3, 5))
case("concat", lambda parts: np.concatenate(parts, 1), [x, y[:, :1], x], axis=1)
case("stack", lambda parts: np.stack(parts, -1), [x, y], axis=-1)
case("unstack", lambda x: list(np.moveaxis(x, 1, 0)), x, axis=1)
case("split", lambda x: np.split(x, 2, 2), x, sections=2, axis=2)
case("split", lambda x: np.split(x, [1, 5], 2), x, sections=[1, 5], axis=2)
case("crop", lambda x: x[:, :, 1:6, 3:7], picture, shape=(1, 1, 5, 4), offsets=(1, 3))
case("expand_dims", lambda x: np.expand_dims(x, (0, -1)), x, axis=(0, -1))
case("squeeze", lambda x: x[:, 0], x[:, :1], axis=1)
case("flatten", np.ravel, x)
case("reshape", lambda x: x.reshape(-1, 3), x, shape=(-1, 3))
case("shape", lambda x: np.int32(x.shape), x)
case("ndarray_size", lambda x: np.int32([x.size]), x)
pads = ((0, 1), (4, 0), (2, 3))
case("pad", lambda x: np.pad(x, pads), x, pads=pads)
for mode in ("edge", "reflect", "symmetric", "wrap"):
    case("pad", lambda x, mode=mode: np.pad(x, pads, mode), x, pads=pads, mode=mode)
case("reverse", lambda x: x[..., ::-1], x, axis=2)
case("slice", lambda x: x[1:, :2, 3:-1], x, begin=(1, 0, 3), end=(9, 2, -1))
case("strided_slice", lambda x: x[:, ::2, 8:1:-3], x, begin=(None, 0, 8), end=(None, None, 1), strides=(1, 2, -3))
case("tile", lambda x: np.tile(x, (3, 1, 2, 2)), x, repeats=(3, 1, 2, 2))
case("transpose", lambda x: x.transpose(2, 0, 1), x, axes=(2, 0, 1))

margins = ((1, 2), (0, 2))
case("space_to_depth", lambda x: on_floats("SpaceToDepth", x, blocksize=2), picture, block=2)
case("depth_to_space", lambda x: on_floats("DepthToSpace", x, blocksize=2), floats(N, 8, H, W), block=2)
case("space_to_batch", lambda x: nchw(oracles.space_to_batch(nhwc(x), (3, 3), margins)), picture, block=3, pads=margins)
case(
    "batch_to_space",
    lambda x: nchw(oracles.batch_to_space(nhwc(x), (2, 2), margins)),
    floats(8, 3, H, W),
    block=2,
    crops=margins,
)
case("space_to_batch_nd", lambda x: oracles.space_to_batch(x, (7, 2), margins), picture, block=(7, 2), pads=margins)
case(
    "batch_to_space_nd",
    lambda x: oracles.batch_to_space(x, (3,), [(1, 0)]),
    floats(6, H, 3),
    block=(3,),
    crops=[(1, 0)],
)
case("shuffle_channel", lambda x: x[:, [0, 3, 1, 4, 2, 5]], floats(N, 6, H, W), groups=2)
case("reorg", lambda x: oracles.reorg(x, 2), floats(N, 8, H, W), stride=2)
patches = {"size": (3, 4), "stride": 2, "padding": 1}
case("im2col", lambda x: oracles.im2col(x, *patches.values()), picture, **patches)
case("im2col", lambda x: oracles.im2col(nchw(x), *patches.values()).T, nhwc(picture), **patches, layout="NHWC")
case(
    "col2im",
    lambda x: oracles.col2im(x, picture.shape, *patches.values()),
    floats(48, 60),
    shape=picture.shape,
    **patches,
)

coordinates = np.int32([[1, 2], [0, -1], [1, 0], [1, 2]])
case("arange", lambda: np.arange(9, -3, -4, np.int32), start=9, stop=-3, step=-4)
case("arange", lambda: np.arange(0, 1, 0.1).astype(np.float32), start=0, stop=1, step=0.1)
case("gather", lambda x, indices: x.take(indices, 2), x, integers(3, 4, low=-W, high=W), axis=2)
case("gather_nd", lambda x, indices: x[*indices.T], x, coordinates[:, [0, 1, 1]])
case("scatter_nd", oracles.scatter_nd, x, coordinates[:, [0, 1, 1]], floats(4))
case("scatter_nd", oracles.scatter_nd, x, coordinates[:, :1], floats(4, 3, W))
case("one_hot", lambda i: np.eye(6, 5, dtype=np.float32)[i].mT, integers(N, W, low=-1, high=6), depth=5, axis=1)
case("sequence_mask", lambda x, n: x * (np.arange(3) < n[:, None])[..., None], x, np.int32([1, 3]), axis=1)


def resize(**attrs):
    nothing, size = np.float32([]), np.int64([N, 4, 8, 16])
    return lambda x: ort("Resize", x.astype(np.float32), nothing, nothing, size, **attrs)


def roi_align(ratio):
    attrs = {"output_height": 3, "output_width": 4, "spatial_scale": 0.5, "sampling_ratio": ratio}
    attrs["coordinate_transformation_mode"] = "output_half_pixel"
    return lambda x, regions: ort("RoiAlign", x, regions[:, 1:].copy(), regions[:, 0].astype(np.int64), **attrs)


def suppress(boxes, scores):
    kept = ort("NonMaxSuppression", boxes[None], scores[None, None], np.int64([H]), np.float32([0.3]))[:, 2]
    return np.pad(kept, (0, H - len(kept))).astype(np.int32)


nearest = resize(mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
case("resize", same_type(nearest), picture, size=(8, 16), method="nearest")
linear = resize(mode="linear", coordinate_transformation_mode="align_corners")
case(
    "resize",
    lambda x: (linear(x) if x.dtype.kind == "f" else np.rint(linear(x))).astype(x.dtype),
    picture,
    size=(8, 16),
    align_corners=True,
)
to_rgb = np.float32([[1, 1, 1], [0, -0.394642334, 2.03206185], [1.13988303, -0.58062185, 0]])
case("yuv_rgb_scale", lambda x: x @ to_rgb, floats(N, H, W, 3))
regions = np.float32([[0, 1, 2, 15, 20.5], [1, -6, -5, 7, 9], [1, 13, 17, 30, 31], [0, 4, 4, 4, 4], [1, 40, 0, 50, 9]])
oracle = lambda x, regions: ort("MaxRoiPool", x, regions, pooled_shape=[3, 4], spatial_scale=0.5)  # noqa: E731
case("roipool", oracle, picture, regions, size=(3, 4), scale=0.5)
case("roi_align", roi_align(2), picture, regions, size=(3, 4), scale=0.5, ratio=2)
case("roi_align", roi_align(0), picture, regions, size=(3, 4), scale=0.5)
oracle = lambda x, regions: oracles.psroipool(x, regions, 4, 2, 0.5)  # noqa: E731
case("psroipooling", oracle, floats(N, 16, H, W), regions, output_dim=4, group_size=2, scale=0.5)
corners = floats(H, 2, low=0, high=1.5)
boxes = np.hstack([corners, corners + floats(H, 2, low=1, high=2)])
case("non_max_suppression", suppress, boxes, floats(H), max_output=H, iou_threshold=0.3)
for iou_loss in (False, True):
    attrs = {"scales": (1, 3), "ratios": (0.5, 2), "stride": 4, "pre_n": 40, "post_n": 30, "iou_threshold": 0.2}
    attrs |= {"min_size": 3, "iou_loss": iou_loss}
    tensors = floats(N, 8, 5, W, low=0, high=1), floats(N, 16, 5, W) / 4, np.float32([[20, 40, 1], [17, 30, 1.5]])
    case("proposal", lambda *tensors, attrs=attrs: oracles.proposal(*tensors, **attrs), *tensors, **attrs)

# The first run of each streaming layer; test_streaming.py follows them through time.
chunk, weights = floats(1, N, 5), floats(8, 5)
case("fsmn", lambda x, *filters: oracles.fsmn([x], *filters)[0], floats(1, 5), floats(3, 5), floats(4, 5))
oracle = lambda x, w, b: oracles.latest_rows([x], w[..., 0], b, 3).T[None]  # noqa: E731
case("cache_conv1d", oracle, chunk, weights[..., None], bias, length=3)
oracle = lambda x, w, b: oracles.latest_rows([x], w, b, 3).reshape(1, 3, 2, 4).transpose(0, 2, 3, 1)  # noqa: E731
case("cache_matmul", oracle, chunk, weights, bias, shape=(1, 3, 2, 4), axes=(0, 2, 3, 1))
