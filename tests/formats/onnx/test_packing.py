import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from ort_oracle import Net, on_each_device

import strop

BLOCK_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
BLOCK_BYTES |= {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292}


def assert_matches_onnx(net, outputs, device):
    model = net.model(outputs)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, net.feed)
    for got, wanted in zip(strop.load(model.SerializeToString(), device=device).run(net.feed), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@on_each_device
@pytest.mark.parametrize(("name", "size"), BLOCK_BYTES.items())
def test_gguf_blocks(name, size, device):
    net = Net(29)
    x = net.input(net.integers(np.uint8, 6 * size))
    assert_matches_onnx(
        net,
        net.DequantizePacked(x, format=f"gguf:{name}", shape=[3, 512 if name.endswith("k") else 64], output_dtype=1),
        device,
    )


@on_each_device
@pytest.mark.parametrize("code", [{"bits": 3}, {"radix": 3, "group_size": 5}, {"radix": 7, "group_size": 21}])
def test_packing_and_back(code, device):
    net = Net(29)
    packed = net.Pack(net.input(net.integers(np.uint8, 23, 2) % code.get("radix", 8)), axis=0, output_type=12, **code)
    assert_matches_onnx(net, [packed, net.Unpack(packed, 23, axis=0, **code)], device)
