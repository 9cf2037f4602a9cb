"""What ONNX's node tests leave out: older opsets, symbolic dimensions, odd geometries and bad inputs."""

import numpy as np
import pytest
from onnx_models import DEVICES, assert_agrees, floats, parse, single
from scipy.special import softmax

import strop
from strop import InputError, ModelError, formats
from strop.passes.decompose import decompose

X = floats(2, 4, 6, 5)
CHANNELS = [abs(floats(4, seed=seed)) for seed in range(4)]


@pytest.mark.parametrize(
    ("op", "opset", "constants", "attrs"),
    [
        ("BatchNormalization", 7, [abs(floats(4, 6, 5, seed=seed)) for seed in range(4)], {"spatial": 0}),
        ("Clip", 7, [], {"min": -0.5}),
        ("Dropout", 7, [], {"ratio": 0.3}),
        ("Hardmax", 11, [], {}),
        ("LogSoftmax", 11, [], {"axis": 2}),
        ("Pad", 7, [], {"pads": [0, 0, 1, -2, 0, 1, 2, 0], "value": 1.5}),
        ("ReduceMean", 11, [], {"axes": [1, -1], "keepdims": 0}),
        ("ReduceSum", 11, [], {"axes": [0]}),
        ("Slice", 9, [], {"starts": [1, -4], "ends": [100, -1], "axes": [3, 2]}),
        ("Softmax", 11, [], {}),
        ("Split", 11, [], {"split": [1, 3], "axis": 1, "outputs": 2}),
        ("TopK", 9, [], {"k": 2, "axis": 2, "outputs": 2}),
        ("Unsqueeze", 11, [], {"axes": [-1, 0]}),
    ],
)
def test_older_opsets(op, opset, constants, attrs):
    assert_agrees(single(op, [X], constants, opset, **attrs), [X])


@pytest.mark.parametrize(
    ("op", "constants", "attrs"),
    [
        ("ArgMax", [], {"axis": 2}),
        ("AveragePool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "pads": [1, 0, 1, 0]}),
        ("BatchNormalization", CHANNELS, {}),
        ("Conv", [floats(6, 2, 3, 3), floats(6)], {"group": 2, "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", [floats(4, 3, 3, 3)], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("CumSum", [2], {"exclusive": 1, "reverse": 1}),
        ("DepthToSpace", [], {"blocksize": 2, "mode": "CRD"}),
        ("Einsum", [floats(4, 3)], {"equation": "nc...,ck->...kn"}),
        ("Expand", [[3, 1, 1, 1, 1]], {}),
        ("Flatten", [], {"axis": -1}),
        ("Gather", [[[-1, 0], [2, 1]]], {"axis": 3}),
        ("GlobalMaxPool", [], {}),
        ("InstanceNormalization", CHANNELS[:2], {}),
        ("LRN", [], {"size": 3}),
        ("MaxPool", [], {"kernel_shape": [2, 2], "outputs": 2, "storage_order": 1}),
        ("NonZero", [], {}),
        ("Pad", [[1, 2, 2, 1], None, [2, 3]], {"mode": "reflect"}),
        ("ReduceLogSumExp", [[2, 3]], {}),
        ("Reshape", [[0, -1, 2]], {}),
        ("Slice", [[-1, 1], [-(2**63), 2**63 - 1], [2, 3], [-2, 1]], {}),
        ("Tile", [[2, 1, 1, 3]], {}),
        ("Trilu", [1], {"upper": 0}),
    ],
)
def test_dimensions_stay_symbolic(op, constants, attrs):
    model = single(op, [X], constants, symbolic=(0, 2, 3), **attrs)
    assert not decompose(formats.read(model.SerializeToString())).needs
    assert_agrees(model, [X], [floats(1, 4, 9, 3)])


def test_shape_arithmetic_is_resolved_at_load():
    model = parse("""(float[b,n,6] x) => (float[] y) <int64 one = {1}, int64 zero = {0}, int64[1] two = {2}> {
        s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  f = Cast<to = 1>(r)
        width = Shape<start = 2>(x)  half = Div(width, two)  lead = Shape<end = 2>(x)
        split = Concat<axis = 0>(lead, two, half)  heads = Reshape(x, split)
        moved = Transpose<perm = [0, 2, 3, 1]>(heads)  y = Add(moved, f)
    }""")
    lowered = decompose(formats.read(model.SerializeToString()))
    assert not lowered.needs and not {"bind", "dims"} & {node.op for node in lowered.graph.nodes}
    assert str(lowered.graph.outputs[0].type) == "float32[b, 2, 3, n]"
    assert_agrees(model, [floats(2, 3, 6)], [floats(1, 7, 6)])


def test_run_time_slice_bounds_need_no_specialising():
    runs = [
        [X, np.array(starts), np.array(ends)]
        for starts, ends in [([0, 1], [1, 99]), ([-9, -2], [2, -1]), ([1, 3], [2, 1])]
    ]
    model = single("Slice", runs[0])
    assert not decompose(formats.read(model.SerializeToString())).needs
    assert_agrees(model, *runs)


def test_run_time_axes():
    assert_agrees(single("ReduceSum", [X, np.array([1])]), [X, [1]], [X, [-1]])


@pytest.mark.parametrize("seed", range(24))
def test_random_windows(seed):
    rng = np.random.default_rng(seed)
    rank, op = seed % 3 + 1, ["Conv", "ConvTranspose", "MaxPool", "AveragePool"][seed % 4]
    x, kernel, strides = floats(2, 4, *rng.integers(6, 9, rank)), rng.integers(2, 4, rank), rng.integers(1, 4, rank)
    attrs = {"kernel_shape": kernel, "strides": strides, "pads": rng.integers(0, 2, 2 * rank)}
    attrs |= {"count_include_pad": seed % 8 // 4} if op == "AveragePool" else {"dilations": rng.integers(1, 3, rank)}
    attrs |= {"output_padding": rng.integers(strides)} if op == "ConvTranspose" else {}
    attrs |= {"group": 2} if "Conv" in op else {"ceil_mode": seed // 12}
    constants = [floats(4, 2, *kernel), floats(4)] if "Conv" in op else []
    assert_agrees(single(op, [x], constants, **{key: np.asarray(a).tolist() for key, a in attrs.items()}), [x])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_far_outside(mode, padding):
    inputs = [X, floats(2, 3, 7, 2) * 2]
    for corners, device in zip((0, 1), DEVICES):
        model = single("GridSample", inputs, opset=20, mode=mode, padding_mode=padding, align_corners=corners)
        assert_agrees(model, inputs, devices=[device])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("iji,j->", [(3, 2, 3), (2,)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("bA,cb", [(2, 3), (4, 2)]),
        ("i,j,->ji", [(2,), (3,), ()]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [floats(*shape) for shape in shapes]
    (got,) = strop.load(single("Einsum", inputs, equation=equation).SerializeToString()).run(*inputs)
    np.testing.assert_allclose(got, np.einsum(equation, *inputs), atol=1e-5, strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_grouped_attention_in_which_a_query_sees_nothing(device):
    q, k, v = inputs = [floats(2, 6, 5, 8), floats(2, 2, 4, 8), floats(2, 2, 4, 3)]
    model = single("Attention", inputs, [np.tri(5, 4, -1, bool)], opset=23, softcap=2.0)
    (result,) = strop.load(model.SerializeToString(), device=device).run(*inputs)
    scores = 2 * np.tanh(q[:, :, 1:] @ k.repeat(3, 1).mT / 8**0.5 / 2)
    expected = softmax(np.where(np.tri(4), scores, -np.inf), -1) @ v.repeat(3, 1)
    np.testing.assert_allclose(result[:, :, 1:], expected, atol=1e-5)
    assert not result[:, :, 0].any()


def test_determinants_pivot():
    x = np.concatenate([floats(3, 5, 5), np.eye(5, dtype=np.float32)[None, [1, 0, 2, 4, 3]], np.ones((1, 5, 5), "f")])
    assert_agrees(single("Det", [x]), [x])


def test_suppression_with_a_varying_number_of_boxes():
    model = parse("""(float[2,n,4] boxes, float[2,3,n] scores) => (int64[k,3] y)
        <int64[1] most = {9223372036854775807}, float[1] overlap = {0.1}, float[1] least = {0.2}> {
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }""")
    assert_agrees(model, *[[floats(2, n, 4), floats(2, 3, n)] for n in (30, 7)], [floats(2, 4, 4), np.zeros((2, 3, 4))])


def test_max_roi_pool():
    inputs = [X, np.float32([[0, 0, 0, 8, 10], [1, 2, 2, 6, 8]])]
    assert_agrees(single("MaxRoiPool", inputs, pooled_shape=[2, 2], spatial_scale=0.5), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "inputs", "problem"),
    [
        ("Gather", [floats(3), np.array([3])], "out of range"),
        ("GatherElements", [floats(3), np.array([-4])], "out of range"),
        ("GatherND", [floats(3, 2), np.array([[0, 2**32]])], "out of range"),
        ("ScatterND", [floats(3), np.array([[7]]), floats(1)], "out of range"),
        ("Div", [np.int32([1, 2]), np.int32([1, 0])], "division by zero"),
        ("Mod", [np.int32([1, 2]), np.int32([1, 0])], "division by zero"),
        ("Range", [np.array(0), np.array(5), np.array(0)], "step of 0"),
        ("Reshape", [floats(6), np.array([4, 2])], "cannot reshape"),
        ("ImageDecoder", [np.zeros(9, np.uint8)], "cannot decode"),
    ],
)
def test_bad_inputs(device, op, inputs, problem):
    model = strop.load(single(op, inputs).SerializeToString(), device=device)
    with pytest.raises(InputError, match=problem):
        model.run(*inputs)


@pytest.mark.parametrize(
    ("op", "constants", "attrs", "problem"),
    [
        ("Conv", [floats(2, 4, 3, 3)], {"kernel_shape": [2, 2]}, "kernel_shape"),
        ("Conv", [floats(2, 3, 3, 3)], {}, "do not suit"),
        ("MaxPool", [], {"kernel_shape": [2, 2], "auto_pad": "WIDE"}, "auto_pad must be"),
        ("MaxPool", [], {"kernel_shape": [2, 2], "strides": [0, 1]}, "positive"),
        ("Einsum", [], {"equation": "ij->i"}, "does not label"),
        ("Slice", [[0, 0], [1, 1], [1, -3]], {}, "distinct axes"),
        ("Cast", [], {"to": 99}, "element type 99"),
        ("Multinomial", [], {}, "from a matrix"),
    ],
)
def test_bad_attributes(op, constants, attrs, problem):
    with pytest.raises(ModelError, match=f"onnx.{op} 'y0'.*{problem}"):
        strop.load(single(op, [X], constants, **attrs).SerializeToString())


def test_unsigned_arithmetic_on_sizes_wraps():
    text = """(float[a,b] x) => (uint32[] y) <uint32 nine = {9}> {
        shape = Shape(x)  sizes = Cast<to = 12>(shape)  less = Sub(sizes, nine)  y = Div(less, nine)
    }"""
    assert_agrees(parse(text), [floats(7, 30)], [floats(20, 2)])
