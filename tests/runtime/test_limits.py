import numpy as np
import pytest
from onnx_models import parse
from runtime.models import both_devices, load, python, whole_numbers

import strop
from strop import InputError, ModelError, limits
from strop.ir import Graph, Node
from strop.operators import primitives as p
from strop.operators import replay
from strop.operators.registry import DECOMPOSITIONS

COUNT = ((), np.int64)


@both_devices
def test_a_bad_index_is_an_error_and_the_model_goes_on(device):
    text = "(float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    model, x = strop.load(parse(text).SerializeToString(), device=device), np.float32([5, 6, 7])
    for index in (3, -4, 2**32, 2**63 - 1):
        assert model.run(x, np.array([-1]))[0] == 7
        with pytest.raises(InputError, match=r"ind(ex|ices)"):
            model.run(x, np.array([index]))


@both_devices
def test_a_check_inside_a_loop_stops_it(device):
    def body(i, x):
        p.check(i < 5, "too far")
        return [p.constant(True), x + 1]

    model = load(lambda n: p.loop_while(p.constant(True), body, [n], n), COUNT, device=device)
    with pytest.raises(InputError, match="too far"):
        model.run(2**62)
    assert model.run(5)[0] == 10


@both_devices
@pytest.mark.parametrize(
    ("count", "message"), [(-1, "negative"), (10**10, "strop.limits"), (2**63 - 1, "strop.limits")]
)
def test_a_size_from_data_is_held_to_the_limits(device, count, message):
    model = load(lambda n: p.scan(p.iota(p.size_from(n), np.int64), "sum", 0), COUNT, device=device)
    with pytest.raises(InputError, match=message):
        model.run(count)
    assert model.run(4)[0].tolist() == [0, 1, 3, 6]


@both_devices
def test_working_memory_is_held_to_its_limit(device, monkeypatch):
    monkeypatch.setattr(limits, "max_arena_bytes", 100_000)
    model = load(lambda x: p.scan(p.scan(x, "sum", 0), "max", 0), (("n",), np.float32), device=device)
    assert model.run(np.ones(100))[0][-1] == 100
    with pytest.raises(InputError, match="max_arena_bytes"):
        model.run(np.ones(100_000))


@pytest.mark.parametrize("call", ["LessOrEqual(x)", "Neg(x, x)"])
def test_the_number_of_operands_is_checked(call):
    with pytest.raises(ModelError, match="operand"):
        strop.load(parse(f"(float[3] x) => (float[3] y) {{ y = {call} }}").SerializeToString())


def test_calls_that_record_nothing_count_as_nodes(monkeypatch):
    monkeypatch.setattr(limits, "max_nodes", 1000)
    monkeypatch.setitem(DECOMPOSITIONS, "call", lambda node: replay.call(node.attrs["body"], []))
    graph = Graph([], [], [])
    for _ in range(30):
        graph = Graph([], [], [Node("call", [], [], {"body": graph}) for _ in range(2)])
    with pytest.raises(ModelError, match="max_nodes"):
        strop.load(graph)


def test_the_number_of_nodes_is_limited(monkeypatch):
    graph = strop.trace(lambda x: sum(x * i for i in range(20)), whole_numbers(3))
    monkeypatch.setattr(limits, "max_nodes", 10)
    with pytest.raises(ModelError, match="max_nodes"):
        strop.load(graph)


def test_ctrl_c_stops_an_endless_loop():
    script = """
        import signal, threading
        from runtime.models import load, p
        from strop.devices.native import builtin
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for device, builtins in (("native", True), ("native", False), ("reference", True)):
            builtin.layouts_hold = lambda: builtins
            model = load(lambda x: p.loop_while(x > 0, lambda i, y: [y > 0, y + 1], [x]), ((), "f4"), device=device)
            try:
                threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
                model.run(1.0)
            except KeyboardInterrupt:
                print(model.run(-2.0)[0])
    """
    assert python(script).split() == ["-2.0"] * 3


@pytest.mark.linux
def test_running_out_of_memory_is_an_input_error():
    """On each way in: a first call, a bound one, a new size, converted inputs, `out=` and inner tensors."""
    script = """
    import resource
    from runtime.models import load, p

    model = load(lambda x: p.scan(p.broadcast_to(x[:, None], (x.shape[0], 1 << 16)), "sum", 1), (("n",), "f4"))
    small, large = np.ones(2, "f4"), np.ones(1000, "f4")
    inner = {"tensors": ["output0"]}
    for options in ({}, inner):
        model.run(small, **options)
    used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), -1))
    calls = [(large, {}), (large, {}), (large[1:], {}), (large.tolist(), {}), (large, {"out": [None]}), (large, inner)]
    for x, options in [*calls, (np.broadcast_to(1.0, 10**9), {})]:
        for each in (model, model.copy()):
            try:
                each.run(x, **options)
            except strop.InputError as error:
                print("memory" in str(error))
    print(model.run(small)[0][1, -1] == 1 << 16)
    """
    assert python(script).split() == ["True"] * 15
