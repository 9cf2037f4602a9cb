"""Models as ONNX Runtime's own optimisers and quantisers write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_by_fusion
from ort_oracle import Net, assert_agrees, on_each_device, product_types

WIDTH, HEADS = 16, 2


def typed(net, output):
    return onnx.shape_inference.infer_shapes(net.model(output))


def convolutional():
    net = Net(17)

    def conv(x, inputs, outputs, **attrs):
        return net.Conv(x, net.floats(outputs, inputs, 3, 3, scale=0.2), net.floats(outputs), pads=[1] * 4, **attrs)

    x = net.MaxPool(net.Relu(conv(net.input(net.floats(2, 3, 12, 12)), 3, 8)), kernel_shape=[2, 2], strides=[2, 2])
    y = net.LeakyRelu(conv(x, 1, 8, group=8), alpha=0.1)
    x = net.Concat(net.Add(x, y), net.Mul(y, net.Sigmoid(conv(y, 8, 8))), axis=1)
    x = net.Flatten(net.GlobalAveragePool(net.AveragePool(x, kernel_shape=[3, 3])))
    x = net.Relu(net.Gemm(x, net.floats(32, 16), net.floats(32), transB=1))
    return typed(net, net.MatMul(x, net.floats(32, 20))), net.feed


def transformer():
    """One BERT layer, spelled as PyTorch exports it."""
    net, one = Net(17), np.float32(1)

    def dense(x):
        return net.Add(net.MatMul(x, net.floats(WIDTH, WIDTH, scale=0.3)), net.floats(WIDTH))

    def heads(x, order):
        return net.Transpose(net.Reshape(dense(x), [0, 0, HEADS, WIDTH // HEADS]), perm=order)

    def norm(x):
        return net.LayerNormalization(x, net.floats(WIDTH), net.floats(WIDTH), axis=-1, epsilon=1e-5)

    ids = net.input(net.rng.integers(0, 30, (2, 5)), ["batch", 5])
    mask = net.Unsqueeze(net.Unsqueeze(net.input(np.array([[1] * 5, [1, 1, 1, 0, 0]]), ["batch", 5]), [1]), [2])
    x = norm(net.Add(net.Gather(net.floats(30, WIDTH), ids), net.floats(1, 5, WIDTH)))
    scores = net.Div(net.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1])), np.float32((WIDTH / HEADS) ** 0.5))
    weights = net.Softmax(net.Add(scores, net.Mul(net.Sub(one, net.Cast(mask, to=1)), np.float32(-10000))), axis=3)
    mixed = net.Transpose(net.MatMul(weights, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = norm(net.Add(dense(net.Reshape(mixed, [0, 0, WIDTH])), x))
    y = dense(x)
    y = net.Mul(net.Mul(y, net.Add(net.Erf(net.Div(y, np.float32(2**0.5))), one)), np.float32(0.5))
    return typed(net, norm(net.Add(dense(y), x))), net.feed


def recurrent():
    net = Net(17)
    weights = [net.floats(1, *shape, scale=0.4) for shape in ((32, 5), (32, 8), (64,))]
    return typed(net, net.LSTM(net.input(net.floats(6, 2, 5)), *weights, hidden_size=8)), net.feed


def optimised(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


def fused(path, feed):
    optimize_by_fusion(onnx.load(path), "bert", HEADS, WIDTH).save_model_to_file(str(path))


def dynamic(path, feed):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, path, reduce_range=True, extra_options=extra)


def static(path, feed, **options):
    feeds = iter([feed])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    kind = quantization.QuantType.QUInt8
    quantization.quantize_static(
        path, path, Reader(), per_channel=True, reduce_range=True, activation_type=kind, **options
    )


def qlinear(path, feed):
    static(path, feed, quant_format=quantization.QuantFormat.QOperator)


CASES = [
    (convolutional, [optimised], "FusedConv FusedGemm"),
    (convolutional, [static], "QuantizeLinear DequantizeLinear"),
    (convolutional, [static, optimised], "QLinearConv QLinearAdd QGemm"),
    (convolutional, [qlinear], "QLinearConv QLinearMul QLinearConcat QLinearAveragePool QLinearMatMul"),
    (convolutional, [dynamic], "ConvInteger MatMulInteger"),
    (transformer, [optimised], "BiasGelu SkipLayerNormalization"),
    (transformer, [fused], "Attention BiasGelu SkipLayerNormalization"),
    (transformer, [fused, dynamic], "QAttention"),
    (transformer, [dynamic, optimised], "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    (recurrent, [dynamic], "DynamicQuantizeLSTM"),
]


@on_each_device
@pytest.mark.parametrize(("build", "tools", "operators"), CASES)
def test_written_models_agree(build, tools, operators, device, tmp_path):
    (model, feed), path = build(), tmp_path / "model.onnx"
    onnx.save(model, path)
    for tool in tools:
        tool(path, feed)
    assert set(operators.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    loaded = assert_agrees(path, feed, device)
    if build is convolutional and tools != [optimised]:
        assert product_types(loaded) == {"int16"}
