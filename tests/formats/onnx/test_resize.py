import numpy as np
import pytest
from ort_oracle import Net, assert_alike, on_each_device, primitives, session

import strop

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
METHODS = [{"nearest_mode": way} for way in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
METHODS += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}]


@on_each_device
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_every_method_at_random_sizes(coordinates, device):
    net = Net(seed=len(coordinates))
    x, results = net.input(net.floats(1, 2, 7, 10)), []
    for method in METHODS:
        attrs = {"coordinate_transformation_mode": coordinates, **method}
        results.append(net.Resize(x, None, None, [1, 2, *net.rng.integers(1, 25, 2)], **attrs))
        results.append(net.Resize(x, None, np.float32([1, 1, *net.rng.choice([0.3, 0.5, 1.7, 2, 3], 2)]), **attrs))
    net.check(results, device)


@on_each_device
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialias(mode, device):
    net = Net()
    x = net.input(net.floats(1, 3, 23, 17))
    net.check(net.Resize(x, None, None, [1, 3, 5, 20], mode=mode, antialias=1, exclude_outside=1), device)


@on_each_device
@pytest.mark.parametrize(("opset", "op"), [(9, "Upsample"), (10, "Resize")])
def test_old_versions(opset, op, device):
    net = Net(opset)
    x, scales = net.input(net.floats(1, 2, 6, 7)), np.float32([1, 1, 2.5, 0.6 if op == "Resize" else 2])
    net.check([net.node(op, x, scales, mode=mode) for mode in ("nearest", "linear")], device)


@on_each_device
def test_symbolic_sizes(device):
    net = Net()
    x, like = (
        net.input(net.floats(1, 2, 4, 5), ["n", 2, "h", "w"]),
        net.input(net.floats(1, 2, 9, 7), ["n", 2, "a", "b"]),
    )
    results = [net.Resize(x, None, np.float32([1, 1, 2, 1.3]), mode=mode) for mode in ("nearest", "linear")]
    model = net.model([*results, net.Resize(x, None, None, net.Shape(like), mode="cubic")]).SerializeToString()
    loaded, oracle = strop.load(model, device=device), session(model)
    for n, h, w, a, b in [(1, 4, 5, 9, 7), (2, 7, 10, 3, 30), (1, 1, 3, 1, 3)]:
        feed = {x: net.floats(n, 2, h, w), like: net.floats(n, 2, a, b)}
        assert_alike(loaded.run(feed), oracle.run(None, feed))


def test_doubling_by_nearest_only_broadcasts():
    net = Net()
    x = net.input(net.floats(1, 2, 4, 5), [1, 2, "h", "w"])
    model = net.check(net.Resize(x, None, np.float32([1, 1, 2, 2])), "reference")
    assert {node.op for node in primitives(model)} == {"reshape", "broadcast_to"}


@pytest.mark.parametrize("scales", [[1, 1, 0, 2], [1, 2], [1, 1, np.nan, 1], [1, 1, 1e9, 1e9]])
def test_bad_scales_are_refused(scales):
    net = Net()
    model = net.model(net.Resize(net.input(net.floats(1, 1, 4, 4)), None, np.float32(scales)))
    with pytest.raises(strop.ModelError, match="Resize"):
        strop.load(model.SerializeToString())


@pytest.mark.parametrize("way", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_ties_that_float32_misses(coordinates, way):
    net, attrs = Net(), {"coordinate_transformation_mode": coordinates, "nearest_mode": way}
    x, like = net.input(net.floats(1, 3), [1, "n"]), net.input(net.floats(1, 2), [1, "m"])
    model = net.model(net.Resize(x, None, None, net.Shape(like), **attrs)).SerializeToString()
    loaded, oracle = strop.load(model), session(model)
    for old, new in np.ndindex(45, 45):
        feed = {x: np.arange(old + 1, dtype=np.float32)[None], like: np.zeros((1, new + 1), np.float32)}
        assert loaded.run(feed)[0].tolist() == oracle.run(None, feed)[0].tolist()
