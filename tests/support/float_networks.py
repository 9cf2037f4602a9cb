"""Small float ONNX networks with the traits that make quantisers fail, and the formats' own runtimes to judge by."""

import numpy as np
import onnx
import onnx.parser
from onnx.numpy_helper import from_array
from scipy.ndimage import gaussian_filter

from strop.runtime.source import Source
from strop.tools.outputs import real_values, stored_values
from strop.tools.peers import PEERS

F = np.float32


def network(path, text, opset=17, **constants):
    """A constant that is given as a list is a shape, to fill with seeded weights."""
    model, rng = (
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}'),
        np.random.default_rng(0),
    )
    for name, given in constants.items():
        if isinstance(given, list):
            given = F(rng.normal(size=given) / np.sqrt(np.prod(given[1:]) if given[1:] else 10))
        model.graph.initializer.append(from_array(np.asarray(given), name))
    onnx.save(model, path)
    return path


def unlike(count, decades=2):
    return F(np.logspace(-decades, 0, count))


def mobile(path, shape="1, 3, 16, 16", opset=17):
    """Channels of very unlike size, one of them dead; a residual; hard-swish spelt out; squeeze and excite."""
    rng, gains = np.random.default_rng(1), unlike(16)
    shift = gains * F(rng.normal(size=16) / 4)
    shift[5] = -100
    text = f"""g (float[{shape}] x) => (float[n, 10] y) {{
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w1, b1)
        normal = BatchNormalization(a, gains, shift, mean, variance)
        wide = Relu(normal)
        c = Conv<group = 16, pads = [1, 1, 1, 1]>(wide, w2, b2)
        shifted = Add(c, three)
        clipped = Clip(shifted, zero, six)
        product = Mul(c, clipped)
        swish = Div(product, six)
        pooled = GlobalAveragePool(swish)
        e = Conv(pooled, w3, b2)
        gate = HardSigmoid(e)
        excited = Mul(swish, gate)
        narrow = Conv(excited, w4)
        f = Conv(narrow, w5)
        sum = Add(narrow, f)
        largest = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(sum)
        features = GlobalAveragePool(largest)
        flat = Flatten(features)
        y = Gemm<transB = 1>(flat, w6, b6)
    }}"""
    weights = {"w1": [16, 3, 3, 3], "w3": [16, 16, 1, 1], "w4": [8, 16, 1, 1], "w5": [8, 8, 1, 1], "w6": [10, 8]}
    weights |= {"w2": F(rng.normal(size=(16, 1, 3, 3)) / 3) / gains[:, None, None, None]}
    normal = {"gains": gains, "shift": shift, "mean": [16], "variance": np.ones(16, F)}
    return network(path, text, opset, **weights, **normal, b1=[16], b2=[16], b6=[10], zero=F(0), three=F(3), six=F(6))


def detector(path):
    """As in YOLO, one output joins boxes in pixels and scores below 1."""
    text = """g (float[1, 3, 16, 16] x) => (float[1, 6, 16, 16] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w1)
        gate = Sigmoid(a)
        swish = Mul(a, gate)
        large = Resize<mode = "nearest">(swish, , scales)
        turned = ConvTranspose<strides = [2, 2]>(swish, w2)
        leaky = LeakyRelu(turned)
        both = Concat<axis = 1>(large, leaky)
        boxes = Conv(both, w3)
        logits = Conv(both, w4)
        scores = Sigmoid(logits)
        y = Concat<axis = 1>(boxes, scores)
    }"""
    boxes = F(np.random.default_rng(2).normal(size=(4, 12, 1, 1)) * 200)
    return network(path, text, w1=[8, 3, 3, 3], w2=[8, 4, 2, 2], w3=boxes, w4=[2, 12, 1, 1], scales=F([1, 1, 2, 2]))


def images(count, seed=0, size=16):
    noise = np.random.default_rng(seed).normal(size=(count, 3, size, size))
    return F(gaussian_filter(noise, (0, 0.5, 1.5, 1.5)) * 7)


def results(path, samples, runtime=None):
    """The first output's real values on each sample."""
    graph = Source.open(path).read()
    stored = [stored_values(sample[None], graph.inputs[0]) for sample in samples]
    run = PEERS[runtime or ("onnxruntime" if path.suffix == ".onnx" else "litert")].open(path, stored[:1])
    return real_values(np.concatenate([run(each)[0] for each in stored]), graph.outputs[0].quantization)


def decibels(found, wanted):
    return 10 * np.log10(np.square(wanted, dtype=float).sum() / np.square(found - wanted, dtype=float).sum())


def operators(path):
    return [node.op.rpartition(".")[2] for node in Source.open(path).read().nodes]
