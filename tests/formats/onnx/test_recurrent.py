import numpy as np
import pytest
from ort_oracle import Net, assert_alike, on_each_device, session

import strop

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CASES = [
    ("RNN", {}),
    ("RNN", {"direction": "bidirectional", "activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3]}),
    ("GRU", {"direction": "reverse", "clip": 0.7}),
    ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
    ("LSTM", {"direction": "bidirectional"}),
    ("LSTM", {"clip": 0.6}),
    ("LSTM", {"input_forget": 1, "direction": "reverse"}),
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "Softsign", "Affine"],
            "activation_alpha": [0.3, 2.0],
            "activation_beta": [0.4, 0.1],
        },
    ),
]


def layer(net, op, x, lengths=None, **attrs):
    ways, rows = 2 if attrs.get("direction") == "bidirectional" else 1, GATES[op] * 6
    weights = [net.floats(ways, *shape, scale=0.5) for shape in ((rows, 5), (rows, 6), (2 * rows,))]
    rest = [] if lengths is None else [lengths, net.input(net.floats(ways, 4, 6))]
    if rest and op == "LSTM":
        rest += [net.input(net.floats(ways, 4, 6)), net.floats(ways, 18)]
    return net.node(op, x, *weights, *rest, hidden_size=6, outputs=3 if op == "LSTM" else 2, **attrs)


@on_each_device
@pytest.mark.parametrize(("op", "attrs"), CASES)
def test_layers_with_states_and_lengths(op, attrs, device):
    net = Net()
    net.check(layer(net, op, net.input(net.floats(7, 4, 5)), net.input(np.int32([7, 3, 0, 1])), **attrs), device)


@on_each_device
@pytest.mark.parametrize("op", GATES)
def test_any_length_and_batch(op, device):
    net = Net()
    x = net.input(net.floats(7, 4, 5), ["time", "batch", 5])
    model = net.model(layer(net, op, x, direction="bidirectional")).SerializeToString()
    loaded, oracle = strop.load(model, device=device), session(model)
    for shape in [(1, 1, 5), (9, 2, 5), (3, 5, 5)]:
        feed = {x: net.floats(*shape)}
        assert_alike(loaded.run(feed), oracle.run(None, feed))


@on_each_device
def test_a_length_past_the_end_is_refused(device):
    net = Net()
    model = net.model(layer(net, "GRU", net.input(net.floats(7, 4, 5)), net.input(np.int32([7, 8, 0, 1]))))
    with pytest.raises(strop.InputError, match="sequence length"):
        strop.load(model.SerializeToString(), device=device).run(net.feed)


@on_each_device
@pytest.mark.parametrize("columns", [(), (24,)])
def test_dynamically_quantised_lstm(columns, device):
    net = Net()
    w, r = (net.integers(np.int8, 2, rows, 24) // 2 for rows in (5, 6))
    parameters = [x for _ in "wr" for x in (net.scales(2, *columns), np.zeros((2, *columns), np.int8))]
    inputs = [net.input(net.floats(4, 2, 5)), w, r, net.floats(2, 48), None, None, None, None, *parameters]
    net.check(
        net.microsoft("DynamicQuantizeLSTM", *inputs, hidden_size=6, direction="bidirectional", outputs=3), device
    )
