"""Train a small digit classifier with NumPy, quantise it to int8, and write both forms with `strop.save`.

    pip install scikit-learn && python examples/digits/train.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository), in the copy that ships with scikit-learn. seven.png is one of its held-out images, enlarged.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_digits

import strop
from strop.ir import Graph, Node, Quantization, TensorType, Value

SIDE, STRIDE, HELD_OUT = 16, 2, 297
FILTERS = [(16, 4, 4, 1), (32, 3, 3, 16), (10, 3, 3, 32)]  # 16x16 -> 7x7 -> 3x3 -> 1x1
rng = np.random.default_rng(0)


def picture(digit):
    """Dark ink on white, as on paper."""
    return Image.fromarray(np.uint8(255 - digit * 255 / 16)).resize((64, 64), Image.Resampling.BICUBIC)


def pixels(image, jitter=0.0):
    """The image as the network sees it, from 0 to 1, after a random affine distortion."""
    matrix = np.eye(2) + rng.normal(0, jitter, (2, 2))
    affine = np.c_[matrix, 32 - matrix @ [32, 32] + rng.normal(0, 32 * jitter, 2)]
    image = image.transform(image.size, Image.Transform.AFFINE, affine.ravel(), fillcolor=255)
    return np.float32(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))[..., None] / 255


def windows(x, size):
    return sliding_window_view(x, (size, size), (1, 2))[:, ::STRIDE, ::STRIDE]


def forward(layers, x):
    """The input, then each layer's result."""
    results = [x]
    for i, (weights, bias) in enumerate(layers, 1):
        y = np.einsum("nhwcij,oijc->nhwo", windows(results[-1], weights.shape[1]), weights, optimize=True) + bias
        results.append(y if i == len(layers) else np.maximum(y, 0))
    return results


def gradients(layers, x, labels):
    """Of the cross-entropy, for each layer's weights and bias."""
    *inputs, logits = forward(layers, x)
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    dy = (odds / odds.sum(-1, keepdims=True) - np.eye(10)[labels, None, None]) / len(x)
    found = []
    for (weights, _), x in reversed(list(zip(layers, inputs))):
        size, span = weights.shape[1], STRIDE * dy.shape[1]
        found = [np.einsum("nhwcij,nhwo->oijc", windows(x, size), dy, optimize=True), dy.sum((0, 1, 2)), *found]
        dx = np.zeros_like(x)
        for i, j in np.ndindex(size, size):
            dx[:, i : i + span : STRIDE, j : j + span : STRIDE] += dy @ weights[:, i, j]
        dy = dx * (x > 0)
    return found


def train(images, labels, steps):
    """Adam, with a rate that falls linearly."""
    layers = [(rng.normal(0, np.prod(shape[1:]) ** -0.5, shape), np.zeros(shape[0])) for shape in FILTERS]
    parameters = [array for layer in layers for array in layer]
    moments = [np.zeros((2, *array.shape)) for array in parameters]
    for step in range(steps):
        batch = rng.integers(len(images), size=64)
        x = np.stack([pixels(images[i], jitter=0.1) for i in batch])
        for array, moment, gradient in zip(parameters, moments, gradients(layers, x, labels[batch])):
            moment[0] += 0.1 * (gradient - moment[0])
            moment[1] += 0.01 * (gradient**2 - moment[1])
            array -= 0.01 * (1 - step / steps) * moment[0] / (np.sqrt(moment[1]) + 1e-8)
    return layers


def build(layers, calibration, int8):
    """The network as TFLite operators. In int8, activations get the ranges that they have on `calibration`."""
    nodes = []

    def activation(name, shape, low, high):
        scale = (high - low) / 255
        quantization = Quantization(scale, round(-128 - low / scale)) if int8 else None
        return Value(TensorType(np.int8 if int8 else np.float32, (1, *shape), quantization), name)

    def constant(name, data, dtype=np.float32, scale=None):
        data = (data if scale is None else np.round(data.T / scale).T).astype(dtype)
        return Value(TensorType(dtype, data.shape, None if scale is None else Quantization(scale)), name, data)

    def apply(op, inputs, output, **options):
        nodes.append(Node(f"tflite.{op}", inputs, [output], options))
        return output

    x = image = activation("image", (SIDE, SIDE, 1), 0, 1)
    for i, ((weights, bias), seen) in enumerate(zip(layers, forward(layers, calibration)[1:]), 1):
        operands = [constant(f"weights{i}", weights), constant(f"bias{i}", bias)]
        if int8:
            scale = abs(weights).max((1, 2, 3)) / 127
            operands = [
                constant(f"weights{i}", weights, np.int8, scale),
                constant(f"bias{i}", bias, np.int32, scale * x.quantization.scale),
            ]
        y = activation(f"conv{i}", seen.shape[1:], seen.min(), seen.max())
        options = {"padding": "VALID", "stride_h": STRIDE, "stride_w": STRIDE}
        x = apply(
            "CONV_2D", [x, *operands], y, fused_activation_function="RELU" if i < len(layers) else "NONE", **options
        )
    logits = Value(TensorType(x.dtype, (1, 10), x.quantization), "logits")
    apply("RESHAPE", [x, constant("shape", np.array([1, 10]), np.int32)], logits)
    return Graph([image], [apply("SOFTMAX", [logits], activation("digit", (10,), 0, 255 / 256), beta=1.0)], nodes)


def main():
    parser = argparse.ArgumentParser(description="Train the digit classifier.")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()

    digits = load_digits()
    images, labels = [picture(digit) for digit in digits.images], digits.target
    layers = train(images[:-HELD_OUT], labels[:-HELD_OUT], args.steps)
    x = np.stack([pixels(image) for image in images])
    for name, inputs in (("float32", x), ("int8", np.int8(np.round(x * 255) - 128))):
        path = args.output / f"digits_{name}.tflite"
        strop.save(build(layers, x[:-HELD_OUT], int8=name == "int8"), path)
        model = strop.load(path)
        guesses = [model.run(one[None])[0].argmax() for one in inputs[-HELD_OUT:]]
        print(f"{path.name}: {np.mean(guesses == labels[-HELD_OUT:]):.1%} of {HELD_OUT} held-out digits")
    images[np.flatnonzero(labels == 7)[-1]].save(args.output / "seven.png")


if __name__ == "__main__":
    main()
