"""Regions of random graphs under random assignments."""

import random
import time
from itertools import pairwise

import numpy as np
import pytest

from strop import InputError, ModelError
from strop.ir import Graph, Node, TensorType, Value
from strop.passes.partition import partition


def random_graph(rng, size, devices, reach):
    """Each node's operator names its device. Inputs come from the last `reach` nodes, and now and then from any."""
    values, nodes = [Value(TensorType(np.float32, [1]))], []
    for i in range(size):
        inputs = [rng.choice(values[-reach:] if rng.random() < 0.95 else values) for _ in range(rng.randint(1, 2))]
        nodes.append(
            Node(f"x.{rng.choice(devices)}", inputs, [Value(values[0].type)], {"state": rng.random() < 0.05}, f"n{i}")
        )
        values.append(nodes[-1].output)
    return Graph(values[:1], values[-2:], nodes)


def by_operator(devices):
    return {name: lambda node, name=name: node.op == f"x.{name}" for name in devices}


def has_state(node):
    return node.attrs["state"]


@pytest.mark.parametrize("seed", range(200))
def test_regions_are_in_order_and_as_large_as_can_be(seed):
    rng = random.Random(seed)
    devices = "abcde"[: rng.randint(1, 5)]
    graph = random_graph(rng, rng.randint(1, 60), devices, rng.randint(1, 20))
    regions = partition(graph, by_operator(devices), is_stateful=has_state)
    order = [node for region in regions for node in region.graph.nodes]
    assert sorted(order, key=graph.nodes.index) == graph.nodes
    stateful = list(filter(has_state, graph.nodes))
    assert list(filter(has_state, order)) == stateful

    handed = set(graph.inputs)
    for region in regions:
        assert handed >= set(region.graph.inputs)
        seen = set(region.graph.inputs)
        for node in region.graph.nodes:
            assert node.op == f"x.{region.device}" and seen >= set(node.inputs)
            seen.add(node.output)
        handed |= set(region.graph.outputs)
    assert handed >= set(graph.outputs) and all(x in graph.inputs or x.producer in order for x in handed)

    homes = {node: i for i, region in enumerate(regions) for node in region.graph.nodes}
    pairs = [(x.producer, node) for node in order for x in node.inputs if x.producer] + list(pairwise(stateful))
    edges = {(homes[a], homes[b]) for a, b in pairs if homes[a] != homes[b]}
    for first, second in edges:
        if regions[first].device == regions[second].device:  # another path must join them
            reached = {first}
            for a, b in sorted(edges - {(first, second)}):
                reached |= {b} if a in reached else set()
            assert second in reached


@pytest.mark.parametrize(
    ("devices", "reach"), [("ab", 1), ("abc", 3), ("abcdefgh", 6), ("abcdefgh", 50), ("abcd", 9999)]
)
def test_ten_thousand_nodes_take_under_two_seconds(devices, reach):
    graph = random_graph(random.Random(0), 10_000, devices, reach)
    start = time.process_time()
    regions = partition(graph, by_operator(devices), is_stateful=has_state)
    assert time.process_time() - start < 2
    assert sum(len(region.graph.nodes) for region in regions) == 10_000


def chain(*ops):
    values = [Value(TensorType(np.float32, [1])) for _ in range(len(ops) + 1)]
    return Graph(
        values[:1], values[-1:], [Node(op, [values[i]], [values[i + 1]], name=f"n{i}") for i, op in enumerate(ops)]
    )


DEVICES = {"fast": lambda node: node.op == "x.a", "slow": lambda node: node.op != "x.c"}


def test_pins_and_reasons():
    def placed(**pins):
        regions = partition(chain("x.a", "x.a", "x.b"), DEVICES, pins)
        return [(region.device, *region.reasons.values()) for region in regions]

    assert placed() == [("fast", *["taken by the first choice"] * 2), ("slow", "not taken by fast")]
    assert placed(a="slow", n0="fast") == [
        ("fast", "pinned by name"),
        ("slow", "pinned by operator", "not taken by fast"),
    ]


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"n9": "fast"}, "no node or operator"),
        ({"n0": "gpu"}, "devices are fast, slow"),
        ({"x.b": "fast"}, "does not take"),
    ],
)
def test_bad_pins(pins, message):
    with pytest.raises(InputError, match=message):
        partition(chain("x.a", "x.b"), DEVICES, pins)


def test_a_node_that_no_device_takes():
    with pytest.raises(ModelError, match=r"x\.c 'n0' is not supported by any device"):
        partition(chain("x.c"), DEVICES)
