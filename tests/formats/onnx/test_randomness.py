"""Random operators, against SciPy's distributions. The streams are fixed, so the outcomes are too."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import parse, single
from ort_oracle import Net, on_each_device
from scipy import special, stats

import strop
from strop.devices.entropy import set_seed

COUNT = 20_001
UNLIKELY = 1e-3


@pytest.fixture(autouse=True)
def fixed_streams():
    set_seed(0)
    yield
    set_seed(None)


def load(model, device):
    return strop.load(model.SerializeToString(), device=device)


@on_each_device
@pytest.mark.parametrize(
    ("op", "attrs", "distribution"),
    [
        ("RandomUniform", {"low": -1.0, "high": 3.0}, stats.uniform(-1, 4)),
        ("RandomNormal", {"mean": 1.0, "scale": 2.0}, stats.norm(1, 2)),
    ],
)
def test_noise_has_its_distribution_and_is_independent(op, attrs, distribution, device):
    net = Net()
    x = net.input(np.zeros(COUNT, np.float32))
    nodes = [net.node(op, shape=[COUNT], **attrs), net.node(f"{op}Like", x, **attrs)]
    model = load(net.model([*nodes, net.node(f"{op}Like", x, dtype=TensorProto.DOUBLE, **attrs)]), device)
    first, second = model.run(net.feed), model.run(net.feed)
    assert [each.dtype for each in first] == [np.float32, np.float32, np.float64]
    for sample in first + second:
        assert stats.kstest(sample, distribution.cdf).pvalue > UNLIKELY
    series = [*first, *second, np.roll(first[0], 1)]
    assert abs(np.corrcoef(series) - np.eye(len(series))).max() < 4 / COUNT**0.5
    model.reset()
    np.testing.assert_array_equal(model.run(net.feed), first)
    assert device == "reference" or model.native


@on_each_device
def test_seeds_and_varying_shapes(device):
    net = Net()
    x = net.input(np.zeros((1, 1), np.float16), ["n", "m"])
    nodes = [net.RandomNormalLike(x, seed=seed) for seed in (1.0, 1.0, 1.5)]
    model = load(net.model(nodes), device)
    for shape in [(3, 7), (2, 64), (1, 6)]:
        a, same, other = model.run(np.zeros(shape, np.float16))
        assert (a.shape, a.dtype) == (shape, np.float16) and (a == same).all() and (a != other).mean() > 0.9


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "attrs"), [("float16", {}), ("float32", {"dtype": TensorProto.BOOL}), ("float64", {})]
)
def test_bernoulli(dtype, attrs, device):
    chances = np.array([0, 0.02, 0.5, 0.9, 1], dtype)
    x = np.tile(chances, (COUNT, 1))
    (drawn,) = load(single("Bernoulli", [x], **attrs), device).run(x)
    assert drawn.dtype == (bool if attrs else dtype) and set(np.unique(drawn)) == {0, 1}
    for column, chance in zip(drawn.T, chances.tolist()):
        assert stats.binomtest(np.count_nonzero(column), COUNT, chance).pvalue > UNLIKELY


@on_each_device
@pytest.mark.parametrize(("dtype", "attrs"), [(np.int32, {}), (np.int64, {"dtype": TensorProto.INT64})])
def test_multinomial(dtype, attrs, device):
    logits = np.float32([[0, 1, 2, -1], [1000, -np.inf, 999, 1001], [-np.inf, -50, -50, -np.inf]])
    (drawn,) = load(single("Multinomial", [logits], symbolic=(0, 1), sample_size=COUNT, **attrs), device).run(logits)
    assert (drawn.shape, drawn.dtype) == ((3, COUNT), dtype)
    for row, chances in zip(drawn, special.softmax(logits.astype(float), 1)):
        counts, possible = np.bincount(row, minlength=4), chances > 0
        assert counts[possible].sum() == COUNT
        assert stats.chisquare(counts[possible], chances[possible] * COUNT).pvalue > UNLIKELY


def test_only_a_seed_makes_processes_draw_alike(tmp_path):
    net = Net()
    x = net.input(np.ones(64, np.float32))
    kept = net.Dropout(x, np.float32(0.5), np.array(True))
    (path := tmp_path / "a.onnx").write_bytes(
        net.model([net.RandomNormalLike(x, seed=1.0), net.RandomNormalLike(x), kept]).SerializeToString()
    )
    script = "import strop, sys; print(*[y.tobytes().hex() for y in strop.load(sys.argv[1]).run([1.0] * 64)])"
    first, second = (subprocess.check_output([sys.executable, "-c", script, path]).split() for _ in range(2))
    assert [a == b for a, b in zip(first, second)] == [True, False, False]  # the second found its code in the cache


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_load_and_each_forked_worker_has_its_own_noise():
    set_seed(None)
    net = Net()
    inner = net.RandomNormal(shape=[8])
    data = net.model(net.Neg(inner))
    first, second = load(data, "reference"), load(data, "reference")
    y, noise = first.run(tensors=[inner])
    assert (y == -noise).all() and (y != second.run()[0]).all()
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    (worker := context.Process(target=lambda: results.put(first.run()[0]))).start()
    worker.join(20)
    assert worker.exitcode == 0 and (results.get() != first.run()[0]).all()


def sampling_loop(seed, step):
    return parse(f"""(int64 m, bool c, float[1] x) => (float[] last, float[] rows) <float top = {{0.8}}> {{
        last, rows = Loop(m, c, x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w, float[] r) {{
            r = RandomUniformLike{seed}(top)  {step}
        }}>
    }}""")


@on_each_device
@pytest.mark.parametrize("seed", ["", "<seed = 3.0>"])
def test_a_loop_stacks_the_numbers_that_stopped_it(seed, device):
    model, lengths = load(sampling_loop(seed, "w = Add(v, r)  on = Less(r, top)"), device), set()
    for _ in range(20):
        total, rows = model.run(np.array(1000), np.array(True), np.float32([0]))
        assert (rows[:-1] < 0.8).all() and rows[-1] >= 0.8 and total == pytest.approx(rows.sum())
        lengths.add(len(rows))
    assert len(lengths) > 3


@on_each_device
def test_each_trip_of_a_growing_loop_draws_anew(device):
    model = load(sampling_loop("<seed = 3.0>", "w = Concat<axis = 0>(v, x)  on = Identity(go)"), device)
    rows = [model.run(np.array(4), np.array(True), np.float32([0]))[1] for _ in range(2)]
    assert np.unique(rows).size == 8


def test_a_loop_that_continues_in_numpy_cannot_draw():
    model = sampling_loop("", "wide = Concat<axis = 0>(x, x)  w = Add(v, wide)  on = Less(r, top)")
    with pytest.raises(strop.StropError, match="cannot use variables or random"):
        load(model, "native").run(np.array(9), np.array(True), np.float32([0]))
