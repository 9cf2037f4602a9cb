"""Makers of random recurrent layers for `random_models`."""

import numpy as np
from random_models import layer, like, scale
from tflite_models import const, op, random_like, tensor

import strop

ACTIVATIONS = ("TANH", "TANH", "RELU6", "RELU_N1_TO_1")


def weights(d, kind, *shape):
    """Float weights, or symmetric ones of the integer type `kind`, that keep sums near 1."""
    size = shape[-1] ** -0.5 if len(shape) > 1 else 0.5
    if kind == np.float32:
        return const(d.rng.normal(0, size, shape), np.float32)
    most = np.iinfo(kind).max
    return const(d.rng.integers(-most, most, shape), kind, scale=size * d.rng.uniform(1, 3) / most)


def bias(d, x, count):
    dtype = np.int64 if x.dtype == np.int16 else np.int32
    return (
        const(d.rng.integers(-3000, 3000, count), dtype, scale=1e-4)
        if x.quantization
        else weights(d, np.float32, count)
    )


def weight_type(d, x):
    """Dynamic-range weights only on a model's own input, where no earlier float error can tip a rounding."""
    return np.int8 if x.quantization or (x in d.inputs and d.chance() and not d.tame) else np.float32


def timing(d, x, time_major=0.5):
    """The batch size, and the options that go with it."""
    major = x.rank == 3 and d.chance(time_major)
    options = {"asymmetric_quantize_inputs": d.chance(), "fused_activation_function": d.pick(*ACTIVATIONS)}
    return x.shape[major], options | ({"time_major": major} if x.rank == 3 else {})


def per_gate(coupled, make):
    return [None if coupled else make(), make(), make(), make()]


def lstm_tensors(d, x, kind, cells, units, coupled):
    """Inputs 1 to 17."""
    inner = np.int16 if x.quantization else kind
    peepholes = not d.tame and d.chance() and (units == cells or not x.quantization)
    projection = units != cells or (not d.tame and d.chance(0.3))
    return [
        *per_gate(coupled, lambda: weights(d, kind, cells, x.shape[-1])),
        *per_gate(coupled, lambda: weights(d, kind, cells, units)),
        *(per_gate(coupled, lambda: weights(d, inner, cells))[:3] if peepholes else [None] * 3),
        *per_gate(coupled, lambda: bias(d, x, cells)),
        *([weights(d, kind, units, cells), d.pick(None, bias(d, x, units))] if projection else [None] * 2),
    ]


def lstm_sizes(d):
    cells = d.channels() + 3
    return (cells, cells, False) if d.tame else (cells, d.pick(cells, cells, d.number(1, cells)), d.chance(0.3))


@layer("LSTM", "float32 int8", (2,))
@layer("UNIDIRECTIONAL_SEQUENCE_LSTM", "float32 int8", (3,))
def lstm(d, x, name):
    (batch, options), (cells, units, coupled) = timing(d, x), lstm_sizes(d)
    tensors = lstm_tensors(d, x, weight_type(d, x), cells, units, coupled)
    norms = [None] * 4
    if d.chance(0.3) and not d.tame:
        norms = per_gate(coupled, lambda: weights(d, np.int16 if x.quantization else np.float32, cells))
    hidden, memory = d.typed(x.dtype, 1, [batch, units]), tensor(np.float32, [batch, cells])
    if x.quantization:
        memory = tensor(np.int16, [batch, cells], 2.0 ** d.number(-15, -9))
        product = hidden if tensors[15] is None else d.typed(np.int8, 1)
        inner = [*[tensor(np.int16, [0], d.rng.uniform(1, 4) / 4096) for _ in range(4)], product]
        options["intermediates"] = [strop.TensorType(value.dtype, [0], value.quantization) for value in inner]
    if x.quantization or d.tame:
        options["fused_activation_function"] = "TANH"
    options |= {"cell_clip": d.pick(0.0, 0.8, 10.0), "proj_clip": d.pick(0.0, 0.7)}
    return op(name, [x, *tensors, hidden, memory, *norms], like(hidden), variables=(18, 19), **options)


@layer("LSTM/basic", "float32 uint8", (2,))
def basic_lstm(d, x, name):
    batch, cells = x.shape[0], d.channels()
    shape = [4 * cells, x.shape[1] + cells]
    if x.quantization:
        matrix = const(random_like(tensor(np.uint8, shape), d.rng), scale=0.005, zero_point=d.number(100, 150))
        offsets = const(d.rng.integers(-9000, 9000, 4 * cells), np.int32, scale=0.005 / 128)
        hidden, memory = tensor(np.uint8, [batch, cells], 2**-7, 128), tensor(np.int16, [batch, cells], 2**-11)
    else:
        matrix, offsets = weights(d, np.float32, *shape), weights(d, np.float32, 4 * cells)
        hidden, memory = like(x, [batch, cells]), like(x, [batch, cells])
    inputs = [x, d.feed(hidden), matrix, offsets, d.feed(memory)]
    outputs = [like(hidden), like(memory), like(hidden), like(memory)]
    return op(name, inputs, outputs, kernel_type="BASIC", fused_activation_function="TANH")[:2]


def second_input(d, x):
    """An auxiliary input or none, and whether it has weights of its own."""
    aux = d.feed(like(x, x.shape)) if d.chance() else None
    return aux, aux is not None and d.chance()


def two_ways(d, x, name, inputs, variables, options):
    merge = d.chance() and (options["time_major"] or x.shape[0] == 1 or "RNN" in name)
    return op(name, inputs, [like(x) for _ in range(2 - merge)], variables, merge_outputs=merge, **options)


@layer("BIDIRECTIONAL_SEQUENCE_LSTM", "float32", (3,))
def bidirectional_lstm(d, x, name):
    (batch, options), (cells, units, coupled), kind = timing(d, x), lstm_sizes(d), weight_type(d, x)
    aux, weighted = second_input(d, x)
    inputs = [x, *lstm_tensors(d, x, kind, cells, units, coupled), *lstm_tensors(d, x, kind, cells, units, coupled)]
    inputs += [*[like(x, [batch, size]) for size in (units, cells) * 2], aux]
    for _ in range(2):
        inputs += per_gate(coupled, lambda: weights(d, kind, cells, x.shape[-1]) if weighted else None)
    return two_ways(d, x, name, inputs, range(35, 39), options | {"cell_clip": d.pick(0.0, 0.8)})


def rnn_tensors(d, x, kind, batch, units):
    return [
        weights(d, kind, units, x.shape[-1]),
        weights(d, kind, units, units),
        bias(d, x, units),
        like(x, [batch, units]),
    ]


@layer("RNN", "float32", (2,))
@layer("UNIDIRECTIONAL_SEQUENCE_RNN", "float32", (3,))
def rnn(d, x, name):
    batch, options = timing(d, x)
    return op(name, [x, *rnn_tensors(d, x, weight_type(d, x), batch, d.channels())], like(x), [4], **options)


@layer("BIDIRECTIONAL_SEQUENCE_RNN", "float32", (3,))
def bidirectional_rnn(d, x, name):
    kind, units = weight_type(d, x), d.channels()
    batch, options = timing(d, x, 0.5 if kind == np.float32 else 0.0)
    aux, weighted = second_input(d, x) if kind == np.float32 else (None, False)
    weighted |= aux is not None and not options["time_major"]
    options["asymmetric_quantize_inputs"] = True
    inputs = [x, *rnn_tensors(d, x, kind, batch, units), *rnn_tensors(d, x, kind, batch, units), aux]
    inputs += [weights(d, kind, units, x.shape[-1]) if weighted else None for _ in range(2)]
    return two_ways(d, x, name, inputs, (4, 8), options)


@layer("SVDF", "float32 int8", (2,))
def svdf(d, x, name):
    (batch, options), kind = timing(d, x), weight_type(d, x)
    rank, units, memory = d.number(1, 3), d.channels(), d.number(1, 4)
    features = weights(d, kind, rank * units, x.shape[1])
    times = weights(d, np.int16 if x.quantization else kind, rank * units, memory)
    state, offsets, y = like(x, [batch, rank * units * memory]), bias(d, x, units), like(x)
    if x.quantization:
        times.data >>= 3
        state = tensor(np.int16, state.shape, scale(x) / 32)
        offsets = const(offsets.data, scale=scale(state) * scale(times))
        y, options["fused_activation_function"] = d.typed(np.int8, 32 * scale(x)), "RELU"
    return op(name, [x, features, times, offsets, state], y, [4], rank=rank, **options)
