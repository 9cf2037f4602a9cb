"""Makers of random layers for `random_models`. They keep clear of the faults of LiteRT that docs/rounding.md lists."""

import ml_dtypes
import numpy as np
from random_models import layer, like, reach, scale
from tflite_models import const, op, tensor

BYTES, QUANTIZED = "int8 uint8", "int8 uint8 int16"
USUAL = f"float32 {QUANTIZED}"


def weighted(d, x, shape, axis, hybrid=False, per_channel=None):
    """Weights with output channels along `axis`, a bias, and the type of the result."""
    count, depth = shape[axis], int(np.prod(shape)) // shape[axis]
    dead = np.expand_dims(d.rng.random(count) < 0.1, [i for i in range(len(shape)) if i != axis])
    if x.dtype.kind == "f" and not hybrid:
        weights = d.given(tensor(x.dtype, shape), lambda w: np.where(dead, 0, w / np.sqrt(depth)))
        return weights, d.given(tensor(x.dtype, [count])), like(x)
    unit, zero = d.around(1 / 64 / np.sqrt(depth)), d.number(0, 255) if x.dtype == np.uint8 else 0
    per_channel = x.dtype != np.uint8 and d.chance(0.7) if per_channel is None else per_channel
    scales = np.float32([unit * d.pick(1, 0.7, 0.31, 1e-3, 1.3) for _ in range(count)] if per_channel else unit)
    weights = tensor(np.uint8 if x.dtype == np.uint8 else np.int8, shape, scales, zero, axis)
    weights = d.given(weights, lambda w: np.where(dead, zero, np.maximum(w, -127) if hybrid else w), fixed=hybrid)
    if hybrid:
        return weights, d.given(tensor(np.float32, [count])), like(x)
    wide = x.dtype == np.int16 and (axis == 3 or d.tame or d.chance())
    bias = tensor(np.int64 if wide else np.int32, [count], scale(x) * scales)
    return (
        weights,
        d.given(bias, lambda b: b * 37 * x.dtype.itemsize**8),
        d.typed(x.dtype, reach(x) * unit * 99 * depth**0.5),
    )


def window(d, x, dilate=True, axes="hw"):
    """The size of a window that fits `x`, and its options."""
    options, size = {"padding": d.pick("SAME", "VALID"), **d.activation()}, []
    for axis, dim in zip(axes, x.shape[1:]):
        gap = d.pick(1, 1, 1, 2, 3) if dilate else 1
        most = (dim - 1) // gap + 1 if options["padding"] == "VALID" else 5
        size.append(min(d.pick(1, 1, 2, 3, 3, 3, 4, 5), most))
        options |= {f"stride_{axis}": d.pick(1, 1, 2, 2, 3)} | ({f"dilation_{axis}_factor": gap} if dilate else {})
    return size, options


def conv(d, x, name, hybrid=False):
    (size, options), depth = window(d, x), x.shape[3]
    if name == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = times = d.pick(1, 1, 1, 2, 3)
        weights, bias, y = weighted(d, x, [1, *size, depth * times], 3, hybrid, hybrid or None)
    else:
        groups = d.pick(*[n for n in range(1, depth + 1) if depth % n == 0]) if d.chance(0.2) else 1
        shape = [groups * d.number(1, 3) if groups > 1 else d.channels(), *size, depth // groups]
        weights, bias, y = weighted(d, x, shape, 0, hybrid, (hybrid and groups > 1) or None)
    return op(name, [x, weights, bias], y, **options)


def transpose_conv(d, x, name, hybrid=False):
    axes = "dhw"[5 - x.rank :]
    size, strides = ([d.number(1, most) for _ in axes] for most in (4, 3))
    padding, count = d.pick("SAME", "VALID"), d.channels()
    reached = size if padding == "VALID" else [1] * len(axes)
    extent = [(dim - 1) * step + taps + d.number(0, step - 1) for dim, step, taps in zip(x.shape[1:], strides, reached)]
    shape, axis = ([count, *size, x.shape[3]], 0) if x.rank == 4 else ([*size, count, x.shape[4]], 3)
    weights, bias, y = weighted(d, x, shape, axis, hybrid, hybrid or None)
    options = {f"stride_{axis}": step for axis, step in zip(axes, strides)} | d.activation()
    return op(name, [[x.shape[0], *extent, count], weights, x, bias][: d.pick(3, 4, 4)], y, padding=padding, **options)


def fully_connected(d, x, name, hybrid=False):
    weights, bias, y = weighted(d, x, [d.channels(), x.shape[-1]], 0, hybrid)
    if weights.dtype == np.int8 and weights.data is not None and d.chance(0.2) and not d.tame:
        weights = const((weights.data >> 4).astype(ml_dtypes.int4), scale=weights.quantization.scale * 16)
        bias = bias if hybrid else None
    options = {"keep_num_dims": d.chance(), "asymmetric_quantize_inputs": d.chance(), **d.activation()}
    return op(name, [x, weights, d.pick(bias, bias, None)], y, **options)


def batch_matmul(d, x, name, hybrid=False):
    adj_x, adj_y = d.chance(0.3), d.chance()
    batch = [dim if hybrid else d.pick(1, dim, dim) for dim in x.shape[:-2]][
        d.pick(0, x.rank - 2) if hybrid else d.number(0, x.rank - 2) :
    ]
    depth = x.shape[-1 - adj_x]
    shape = [*batch, *[depth, d.channels()][:: -1 if adj_y else 1]]
    other = tensor(np.int8, shape, 0.01) if hybrid else d.typed(x.dtype, depth**-0.5, shape)
    y = (
        tensor(np.int32)
        if x.dtype == np.int8 and d.chance(0.1)
        else d.typed(x.dtype, reach(x) * reach(other) * depth**0.5)
    )
    other = d.given(other, fixed=hybrid)
    return op(name, [x, other], y, adj_x=adj_x, adj_y=adj_y, asymmetric_quantize_inputs=d.chance())


for names, make, types, ranks in [
    ("CONV_2D DEPTHWISE_CONV_2D", conv, USUAL, (4,)),
    ("TRANSPOSE_CONV", transpose_conv, USUAL, (4,)),
    ("FULLY_CONNECTED", fully_connected, USUAL, (1, 2, 2, 3, 4)),
    ("BATCH_MATMUL", batch_matmul, "float32 int8 int16", (2, 3, 4)),
]:
    layer(names, types, ranks)(make)
    hybrids = " ".join(f"{name}/hybrid" for name in names.split())
    layer(hybrids, "float32", ranks[: 2 if "BATCH" in names else None], abrupt=True)(
        lambda d, x, name, make=make: make(d, x, name, hybrid=True)
    )
layer("CONV_3D_TRANSPOSE", "float32", (5,))(transpose_conv)


@layer("CONV_3D", "float32", (5,))
def conv_3d(d, x, name):
    size, options = window(d, x, axes="dhw")
    weights, bias, y = weighted(d, x, [*size, x.shape[4], d.channels()], 4)
    return op(name, [x, weights, bias], y, **options)


@layer("L2_POOL_2D", "float32", (4,))
@layer("MAX_POOL_2D AVERAGE_POOL_2D", USUAL, (4,))
def pool(d, x, name):
    size, options = window(d, x, dilate=False)
    height, width = x.shape[1:3] if d.chance(0.2) else size
    return op(name, [x], like(x), filter_height=height, filter_width=width, **options)


def partner(d, x, change=lambda array, value: array):
    """A second operand that broadcasts with `x`."""
    shape = x.shape if d.chance() else [d.pick(1, dim) if dim > 1 else d.pick(1, 1, 3) for dim in x.shape]
    other = d.typed(x.dtype, reach(x), shape[d.pick(0, 0, d.number(0, x.rank)) :])
    return d.given(other, lambda array: change(array, other))


def nonzero(array, value):
    zero = value.quantization.zero_point.item() if value.quantization else 0
    return np.where(array == zero, zero ^ 1, array)


@layer("ADD", f"{USUAL} float16 int32 int64")
@layer("SUB", f"{USUAL} int32 int64")
def add(d, x, name):
    other = x if d.chance(0.1) else partner(d, x)
    y = d.typed(x.dtype, max(reach(x), reach(other)))
    return op(name, d.pick([x, other], [other, x]), y, pot_scale_int16=False, **d.activation())


@layer("ADD/shifts SUB/shifts", "int16")
def add_by_shifts(d, x, name):
    unit = 2.0 ** np.round(np.log2(scale(x)))
    x = op("QUANTIZE", [x], tensor(np.int16, x.shape, unit))
    d.names.append("QUANTIZE")
    other = d.given(tensor(np.int16, x.shape, unit / 2 ** d.number(0, 4)))
    return op(name, d.pick([x, other], [other, x]), like(x), pot_scale_int16=True, **d.activation())


@layer("MUL", f"{USUAL} float16 int32 int64 uint32 complex64")
def multiply(d, x, name):
    other = partner(d, x)
    options = {} if x.dtype.name in ("complex64", "uint32") else d.activation()
    return op(name, [x, other], d.typed(x.dtype, reach(x) * reach(other)), **options)


@layer("DIV", f"{USUAL} int32", abrupt=True)
def divide(d, x, name):
    other = partner(d, x, nonzero)
    y = d.typed(x.dtype, 4 * reach(x) / reach(other))
    d.unsure = y.quantization and y.quantization.zero_point.item()
    return op(name, [x, other], y, **d.activation())


@layer("SQUARED_DIFFERENCE", "float32 int8 int32")
def squared_difference(d, x, name):
    other = partner(d, x)
    return op(name, [x, other], d.typed(x.dtype, 4 * max(reach(x), reach(other)) ** 2))


@layer("MAXIMUM MINIMUM", f"{USUAL} float16 int32 int64")
@layer("ADD_N", "float32 int32")
@layer("ATAN2", "float32 float64", abrupt=True)
@layer("FLOOR_DIV FLOOR_MOD", "float32 int8 int16 int32", abrupt=True)
@layer("LOGICAL_AND LOGICAL_OR", "bool")
@layer("BITWISE_XOR RIGHT_SHIFT", f"{QUANTIZED} uint16 int32 uint32")
def stored_values(d, x, name):
    return op(
        name,
        [
            x,
            d.given(
                like(x, x.shape),
                lambda array: np.where((array == 0) | (array == -1), 1, array) if "FLOOR" in name else array,
            ),
        ],
        like(x),
    )


@layer("POW", "float32 int32", abrupt=True)
def power(d, x, name):
    base = op("FLOOR_MOD", [x, [100]], like(x)) if x.dtype == np.int32 else op("ABS", [x], like(x))
    return op(name, [base, partner(d, x, lambda e, _: abs(e) % 4 + (1 if x.dtype == np.int32 else 0))], like(x))


@layer("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", f"{USUAL} float16 int32 int64", abrupt=True)
def comparison(d, x, name):
    other = partner(d, x)
    if x.quantization and max(scale(x), scale(other)) >= 1:
        x, other = (d.feed(tensor(x.dtype, value.shape, 0.5)) for value in (x, other))
    return op(name, [x, other], tensor(bool))


@layer("RELU RELU6 GELU LEAKY_RELU", USUAL)
@layer("RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH", f"float32 {BYTES}")
@layer("ABS NEG", "float32 int8 int16 int32")
@layer("ELU", "float32 int8")
@layer("SIN COS", "float32 float16")
@layer("SQUARE", "float32")
@layer("CEIL FLOOR ROUND SIGN", "float32", abrupt=True)
@layer("LOGICAL_NOT", "bool")
def unary(d, x, name):
    options = {"GELU": {"approximate": d.chance()}, "LEAKY_RELU": {"alpha": d.pick(0.01, 0.2, 0.5, 1.5)}}
    y = like(x) if d.chance(0.3) else d.typed(x.dtype, reach(x))
    d.slack = int(name == "GELU" and x.dtype == np.int16)
    if name == "HARD_SWISH" and scale(y) <= scale(x) / 128:
        y = like(x)
    return op(name, [x], y, **options.get(name, {}))


@layer("EXP LOG SQRT RSQRT", "float32 int8 int16", abrupt=True)
def on_a_domain(d, x, name):
    """These refuse some inputs, or overflow on them, so they take an input of their own."""
    x = d.feed(d.typed(x.dtype, 1 / 64 if name == "EXP" else 4, x.shape))
    for arrays in d.calls if "SQRT" in name else ():
        arrays[-1] = np.maximum(arrays[-1], x.quantization.zero_point.item()) if x.quantization else abs(arrays[-1])
    return op(name, [x], d.typed(x.dtype, 2 + reach(x) ** 0.5))


@layer("PRELU", USUAL)
def prelu(d, x, name):
    alpha = d.given(
        d.typed(
            np.int8 if x.dtype == np.int16 else x.dtype,
            0.5,
            [d.pick(1, dim) for dim in x.shape[d.number(0, x.rank - 1) :]],
        )
    )
    return op(name, [x, alpha], d.typed(x.dtype, reach(x) * max(reach(alpha), 1)))


def unit_range(dtype, signed):
    """The one quantisation that LiteRT allows for results in [0, 1), or in [-1, 1)."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f" or dtype == np.int16:
        return tensor(dtype, scale=2**-15 if dtype == np.int16 else None)
    return tensor(dtype, [], 2.0 ** (signed - 8), np.iinfo(dtype).min + 128 * signed)


@layer("LOGISTIC TANH", f"{USUAL} float16")
@layer("L2_NORMALIZATION", f"float32 {BYTES}", abrupt=True)
def bounded(d, x, name):
    return op(name, [x], unit_range(x.dtype, signed=name != "LOGISTIC"))


@layer("SOFTMAX", f"{USUAL} float16")
def softmax(d, x, name):
    wide = x.dtype.itemsize == 1 and d.chance(0.2)
    y = tensor(np.int16, [], 2**-16, -32768) if wide else unit_range(x.dtype, signed=False)
    return op(name, [x], y, beta=max(d.pick(1.0, 1.0, 0.3, 2.5), 2**-24 / scale(x)))


@layer("LOG_SOFTMAX", f"float32 {BYTES}")
def log_softmax(d, x, name):
    return op(name, [x], tensor(x.dtype, [], 1 / 16, np.iinfo(x.dtype).max) if x.quantization else like(x))


@layer("LOCAL_RESPONSE_NORMALIZATION", "float32", (4,))
def local_response(d, x, name):
    x, d.kernels = d.feed(like(x, x.shape)), "builtin"
    return op(name, [x], like(x), radius=d.number(0, 5), bias=1.5, alpha=0.3, beta=d.pick(0.5, 0.75, 1.0))


@layer("MEAN SUM REDUCE_MAX REDUCE_MIN", f"{USUAL} int32 int64")
@layer("REDUCE_PROD", "float32 int8 int16")
@layer("REDUCE_ANY REDUCE_ALL", "bool")
def reduction(d, x, name):
    axes = [d.number(-x.rank, x.rank - 1) for _ in range(d.number(1, 3))]
    count = np.prod([x.shape[axis] for axis in {axis % x.rank for axis in axes}])
    if name == "REDUCE_PROD":
        x, axes, count = d.feed(d.typed(x.dtype, 1, [2, 3, 2, 5])), [1, d.pick(0, 1, 2)], 1
        size = reach(x) ** (3 if axes[1] == 1 else 6)
    else:
        size = reach(x) * (count**0.5 if name == "SUM" else 1)
    y = like(x) if name[-3:] in ("MAX", "MIN") or (name != "REDUCE_PROD" and d.chance(0.3)) else d.typed(x.dtype, size)
    return op(name, [x, axes], y, keep_dims=d.chance())


@layer("CUMSUM", "float32 int32 int64")
def cumsum(d, x, name):
    return op(name, [x, d.number(-x.rank, x.rank - 1)], like(x), exclusive=d.chance(), reverse=d.chance())


@layer("ARG_MAX ARG_MIN", f"float32 {BYTES} int32 bool", abrupt=True)
def position(d, x, name):
    dtype = "int32" if d.tame else d.pick("int32", "int64")
    return op(name, [x, d.number(-x.rank, x.rank - 1)], tensor(dtype), output_type=dtype.upper())


@layer("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", USUAL, (4,))
def resize(d, x, name):
    size = [d.pick(2 * dim, d.number(1, 20)) for dim in x.shape[1:3]]
    align = d.chance(0.3)
    centers = d.chance() and (not align or "NEAREST" in name)
    return op(name, [x, size], like(x), align_corners=align, half_pixel_centers=centers)


@layer("QUANTIZE", USUAL, abrupt=True)
def quantize(d, x, name):
    dtype = d.pick(*{"float32": QUANTIZED, "int16": "int8 int16"}.get(x.dtype.name, BYTES).split())
    y = d.typed(dtype, reach(x))
    if x.dtype.itemsize == 1 and d.chance():
        zero = x.quantization.zero_point + np.iinfo(dtype).min - np.iinfo(x.dtype).min
        y = tensor(dtype, [], scale(x), d.pick(zero, y.quantization.zero_point))
    return op(name, [x], y)


@layer("DEQUANTIZE", f"{QUANTIZED} float16")
def dequantize(d, x, name):
    return op(name, [x], tensor(np.float32))


@layer("FAKE_QUANT", "float32", abrupt=True)
def fake_quant(d, x, name):
    return op(name, [x], like(x), min=d.rng.uniform(-3, 0.2), max=d.rng.uniform(0.5, 3), num_bits=d.pick(4, 8, 16))


@layer("CONCATENATION", f"{USUAL} float16 int32 int64 bool")
def concatenation(d, x, name):
    axis, parts = d.number(-x.rank, x.rank - 1), [x]
    for _ in range(d.number(1, 2)):
        shape = list(x.shape)
        shape[axis] = d.number(1, 9)
        parts.append(d.given(d.typed(x.dtype, reach(x), shape) if x.dtype == np.uint8 else like(x, shape)))
    return op(name, parts[:: d.pick(1, -1)], like(x), axis=axis)


@layer("EMBEDDING_LOOKUP", "int32", (1,))
def embedding_lookup(d, x, name):
    rows, dtype = d.number(1, 9), d.pick(np.float32, np.int8, ml_dtypes.int4)
    scales = None if dtype == np.float32 else d.rng.uniform(0.01, 1, d.pick(1, rows))
    table = const(d.rng.uniform(-7, 7, [rows, 2 * d.channels()]).astype(dtype), scale=scales)
    return op(name, [op("FLOOR_MOD", [x, [rows]], like(x)), table], tensor(np.float32))
