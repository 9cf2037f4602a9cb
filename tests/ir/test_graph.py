import pickle
from itertools import pairwise

import numpy as np
import pytest

import strop
from strop.ir import Graph, Node, Quantization, TensorType, Value, check_graph


def value(name, shape=(2,)):
    return Value(TensorType(np.float32, shape), name)


def chain(length):
    values = [value(f"v{i}") for i in range(length + 1)]
    return Graph(values[:1], values[-1:], [Node("neg", [x], [y]) for x, y in pairwise(values)])


def nested(depth):
    graph = chain(1)
    for _ in range(depth):
        graph = Graph([], [], [Node("if", [], [], {"if_true": graph, "if_false": graph})])
    return graph


def test_subgraphs_that_are_shared_are_visited_once():
    check_graph(nested(30))
    assert len(list(nested(30).walk())) == 31


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.nodes.reverse(), "'v1' is read before"),
        (lambda g: g.nodes.append(g.nodes[0]), "'v1' is written twice"),
        (lambda g: g.outputs.append(value("lost")), "graph output: tensor 'lost'"),
        (lambda g: g.inputs.append(value("x", [-2])), "negative dimension"),
        (lambda g: g.inputs.append(value("x", [1] * 17)), "max_rank"),
        (lambda g: g.inputs.append(value("x", [0, 2**62, 2**62])), "max_tensor_bytes"),
        (lambda g: g.outputs.append(Value(TensorType("f4", [3]), "c", np.zeros(2, "f4"))), "data of constant 'c'"),
        (lambda g: g.nodes.extend(nested(40).nodes), "max_nesting"),
        (lambda g: g.nodes.append(Node("if", [], [], {"if_true": Graph([], g.inputs, [])})), "'v0' is read before"),
        (lambda g: g.nodes.extend([Node("spin", [], []), Node("fold", [], [])]), "unsupported operators: fold, spin"),
    ],
)
def test_a_damaged_graph_is_refused(damage, message):
    damage(graph := chain(2))
    with pytest.raises(strop.ModelError, match=message):
        strop.load(graph)


def test_printing():
    x, y = Value(TensorType(np.int8, ["n", 2], Quantization(0.5, 3)), 'a "b"\n'), value("", ["n", 2])
    small, large = (Value(TensorType(np.int32, [size]), data=np.ones(size, np.int32)) for size in (2, 9))
    node = Node("demo", [x, None, small, large], [y], {"axis": 1, "body": chain(1)})
    assert str(Graph([x], [y], [node])).splitlines() == [
        'graph(%0 "a \\"b\\"\\n": int8[n, 2] Quantization(scale=0.5, zero_point=3)) {',
        '  %1: float32[n, 2] = demo(%0, none, int32([1, 1]), int32[9], axis=1, body=graph(%0 "v0": float32[2]) {',
        '    %1 "v1": float32[2] = neg(%0)',
        "    return %1",
        "  })",
        "  return %1",
        "}",
    ]


def test_a_long_graph_pickles():
    graph = chain(3000)
    assert str(pickle.loads(pickle.dumps(graph))) == str(graph)
