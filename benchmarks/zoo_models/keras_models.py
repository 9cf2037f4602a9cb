"""`python -m zoo_models.keras_models FILE...` converts architectures in Keras to TFLite. It needs only TensorFlow."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from zoo_models import SIZES, export_all

# The shapes and types of a model's inputs, for sizes (batch, a, b).
INPUTS = {
    "image": lambda batch, a, b: [((batch, 9 * a + 20, 9 * b + 20, 3), "float32")],
    "even image": lambda batch, a, b: [((batch, 8 * a, 8 * b, 3), "float32")],
    "frames": lambda batch, a, b: [((batch, 7 * a - 6, 16), "float32")],
    "stream": lambda batch, a, b: [((1, 7 * a + b - 7, 16), "float32")],  # the converter needs a loop's batch
    "wave": lambda batch, a, b: [((batch, 331 * a + 200), "float32")],
    "tokens": lambda batch, a, b: [((batch, 5 * a), "int32")],
    "fields": lambda batch, a, b: [((batch * a, 6), "int32")],
    "history": lambda batch, a, b: [((batch, 3 * a), "int32"), ((batch, b), "int32")],
}
MODELS = {}


def model(field, inputs):
    def register(function):
        MODELS[function.__name__] = field, INPUTS[inputs], function

    return register


def conv(x, channels, size=3, stride=1, activation="relu"):
    return L.Conv2D(channels, size, stride, "same", activation=activation, bias_initializer="random_normal")(x)


def dense(x, width, activation=None):
    return L.Dense(width, activation, bias_initializer="random_normal")(x)


def embed(x, width=32, **options):
    return L.Embedding(100, width, embeddings_initializer="glorot_normal", **options)(x)


def apply(function, *inputs, shape):
    """TensorFlow's own operators, as a layer. `shape` is the result's, without the batch."""
    return L.Lambda(lambda each: function(*each), output_shape=shape)(list(inputs))


@model("vision", "image")
def mobilenet_v3(x):
    x = conv(x, 16, 3, 2, "hard_swish")
    y = L.DepthwiseConv2D(5, 2, "same", activation="hard_swish")(conv(x, 48, 1))
    gate = conv(conv(L.GlobalAveragePooling2D(keepdims=True)(y), 12, 1), 48, 1, 1, "hard_sigmoid")
    return dense(L.GlobalAveragePooling2D()(conv(y * gate, 24, 1)), 10)


@model("vision", "image")
def inception(x):
    x = L.MaxPooling2D(3, 2)(L.Conv2D(16, 3, 2)(x))
    branches = [conv(x, 8, 1), conv(conv(x, 8, (1, 7)), 8, (7, 1)), conv(L.AveragePooling2D(3, 1, "same")(x), 8, 1)]
    return dense(L.GlobalMaxPooling2D()(L.Concatenate()(branches)), 10)


@model("vision", "image")
def deeplab(x):
    y = conv(conv(x, 16, 3, 2), 16, 3, 2)
    y = L.Concatenate()([L.SeparableConv2D(8, 3, padding="same", dilation_rate=rate)(y) for rate in (1, 2, 3)])
    return apply(lambda y, x: tf.image.resize(y, tf.shape(x)[1:3]), conv(y, 4, 1), x, shape=(None, None, 4))


@model("vision", "even image")
def pix2pix(x):
    skip = conv(x, 16, 4, 2, "leaky_relu")
    y = L.Conv2DTranspose(16, 4, 2, "same")(L.GroupNormalization(-1)(conv(skip, 16, 4, 2)))
    return L.Conv2DTranspose(3, 4, 2, "same", activation="tanh")(L.Concatenate()([y, skip]))


@model("vision", "image")
def espcn(x):
    return apply(lambda y: tf.nn.depth_to_space(y, 2), conv(conv(x, 16, 5), 12), shape=(None, None, 3))


@model("detection", "image")
def ssd(x):
    levels = [x := conv(x, 16, 3, 4), conv(x, 16, 3, 2)]
    return L.Concatenate(1)([L.Reshape((-1, 6))(conv(level, 18, activation=None)) for level in levels])


@model("detection", "even image")
def yolo(x):
    def decode(y):
        cells = tf.stack(tf.meshgrid(tf.range(tf.shape(y)[2]), tf.range(tf.shape(y)[1])), -1)
        boxes = tf.concat([tf.sigmoid(y[..., :2]) + tf.cast(cells, tf.float32), tf.exp(y[..., 2:])], -1)
        return tf.reshape(boxes, [tf.shape(y)[0], -1, 4])

    fine = conv(x, 16, 3, 4, "silu")
    y = L.Concatenate()([fine, L.UpSampling2D()(conv(L.MaxPooling2D()(fine), 16))])
    return apply(decode, conv(y, 4, 1, 1, None), shape=(None, 4))


@model("text", "tokens")
def transformer(x):
    x = embed(x)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 16)(x, x))
    return L.LayerNormalization()(x + dense(dense(x, 64, "gelu"), 32))


@model("text", "tokens")
def text_cnn(x):
    x = embed(x)
    return dense(
        L.Concatenate()([L.GlobalMaxPooling1D()(L.Conv1D(16, size, activation="relu")(x)) for size in (3, 5)]), 4
    )


@model("speech", "frames")
def wavenet(x):
    for rate in (1, 4):
        value, gate = (
            L.Conv1D(16, 2, padding="causal", dilation_rate=rate, activation=each)(x) for each in ("tanh", "sigmoid")
        )
        x = x + dense(value * gate, 16)
    return x


@model("speech", "wave")
def yamnet(x):
    spectra = apply(lambda x: tf.expand_dims(tf.abs(tf.signal.stft(x, 64, 32)), 3), x, shape=(None, 33, 1))
    return dense(L.GlobalAveragePooling2D()(L.SeparableConv2D(16, 3, 2, "same")(conv(spectra, 8, 3, 2))), 5)


@model("recurrent", "stream")
def lstm(x):
    return dense(L.LSTM(32)(x), 4)


@model("recurrent", "stream")
def bigru(x):
    return dense(L.Bidirectional(L.GRU(16))(x), 4)


@model("recommender", "fields")
def deepfm(x):
    rows = embed(x, 8)
    pairs = keras.ops.sum(rows, 1) ** 2 - keras.ops.sum(rows**2, 1)
    return dense(L.Concatenate()([pairs, dense(L.Flatten()(rows), 32, "relu")]), 4)


@model("recommender", "history")
def din(history, candidates):
    wanted = embed(candidates)
    return dense(L.Concatenate()([wanted, L.Attention()([wanted, embed(history)])]), 2)


@model("vision", "image")
def maxvit(x):
    def windows(y):
        y = tf.pad(y, [[0, 0], [0, -tf.shape(y)[1] % 4], [0, -tf.shape(y)[2] % 4], [0, 0]])
        grid = tf.reshape(y, [-1, tf.shape(y)[1] // 4, 4, tf.shape(y)[2] // 4, 64])
        return tf.reshape(tf.transpose(grid, [0, 1, 3, 2, 4]), [-1, 16, 16])

    y = apply(windows, conv(x, 16, 3, 4), shape=(16, 16))
    return y + L.MultiHeadAttention(2, 8)(y, y)


@model("detection", "image")
def retinanet(x):
    def best(y):
        cells = tf.reshape(y, [tf.shape(y)[0], -1, 5])
        return tf.gather(
            cells, tf.math.top_k(cells[:, :, 0], tf.minimum(tf.shape(cells)[1], 100)).indices, batch_dims=1
        )

    coarse = conv(fine := conv(x, 16, 3, 4), 16, 3, 2)
    y = apply(lambda a, b: a + tf.image.resize(b, tf.shape(a)[1:3], "nearest"), fine, coarse, shape=(None, None, 16))
    return apply(best, conv(y, 5, activation=None), shape=(None, 5))


@model("vision", "image")
def resnet_rs(x):
    x = L.AveragePooling2D(2, padding="same")(L.Conv2D(16, 3, 2)(L.ZeroPadding2D(1)(L.Cropping2D(1)(x))))
    y = L.BatchNormalization()(L.Conv2D(16, 3, padding="same")(conv(x, 16, 1)))
    return dense(L.GlobalAveragePooling2D()(L.ReLU()(x + y)), 10)


@model("speech", "frames")
def melgan(x):
    x = L.Conv1DTranspose(8, 8, 4, "same", activation="leaky_relu")(L.Conv1D(16, 7, padding="same")(x))
    x = x + L.Conv1D(8, 3, dilation_rate=3)(
        apply(lambda x: tf.pad(x, [[0, 0], [3, 3], [0, 0]], "REFLECT"), x, shape=(None, 8))
    )
    return L.Conv1D(1, 7, padding="same", activation="tanh")(L.UpSampling1D(2)(x))


@model("recurrent", "stream")
def deep_speech(x):
    return dense(L.SimpleRNN(16, return_sequences=True)(L.Conv1D(16, 5, 2, "same")(x)), 8, "softmax")


def export(name, exporter, path):
    keras.utils.set_random_seed(0)
    _, inputs, build = MODELS[name]
    calls, rng = [inputs(*size) for size in SIZES], np.random.default_rng(0)
    specs = [
        tf.TensorSpec(
            [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*[shape for shape, _ in each])], each[0][1]
        )
        for each in zip(*calls)
    ]
    given = [keras.Input(batch_shape=spec.shape, dtype=spec.dtype.name) for spec in specs]
    network = keras.Model(given, build(*given))
    function = tf.function(lambda *arrays: network(list(arrays)), autograph=False).get_concrete_function(*specs)
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())
    return [
        [
            (rng.normal(size=shape) if dtype == "float32" else rng.integers(1, 100, shape)).astype(dtype)
            for shape, dtype in call
        ]
        for call in calls
    ]


if __name__ == "__main__":
    export_all(export)
