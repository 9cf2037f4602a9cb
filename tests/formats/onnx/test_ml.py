"""Linear models, SVMs, encoders and maps, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from ort_oracle import Net, on_each_device, session

import strop
from strop.compat import onnxruntime as drop_in

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def numbers(net, count, scale=1.0):
    return net.floats(count, scale=scale).tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    net = Net()
    x, results = net.input(net.floats(9, 4), ["n", 4]), []
    for count, names in [(1, "ab"), (2, "ab"), (3, "abc")]:
        attrs = {
            "coefficients": numbers(net, 4 * count),
            "intercepts": numbers(net, count),
            "post_transform": transform,
        }
        results.append(net.ml("LinearRegressor", x, targets=count, **attrs))
        results += net.ml("LinearClassifier", x, classlabels_strings=list(names), outputs=2, **attrs)
        results += net.ml("LinearClassifier", x, classlabels_ints=list(names.encode()), outputs=2, **attrs)
    net.check(results, "reference")


def test_probit():
    net = Net()
    x = net.input(np.linspace(0.001, 0.999, 50, dtype=np.float32)[:, None])
    net.check(net.ml("LinearRegressor", x, coefficients=[1.0], intercepts=[0.0], post_transform="PROBIT"), "native")


def machine(net, kernel, count):
    return {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": numbers(net, 4 * count)}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("attrs", [{}, {"one_class": 1}, {"post_transform": "LOGISTIC"}], ids=str)
def test_support_vector_regression(kernel, attrs):
    net = Net()
    x, attrs = net.input(net.floats(9, 4)), attrs | machine(net, kernel, 7) | {"rho": [0.25]}
    results = [net.ml("SVMRegressor", x, n_supports=7, coefficients=numbers(net, 7), **attrs)]
    net.check([*results, net.ml("SVMRegressor", x, coefficients=numbers(net, 4), **attrs)], "reference")


@on_each_device
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(("kernel", "transform", "chances"), list(zip(KERNELS * 2, TRANSFORMS * 2, [0] * 4 + [1] * 4)))
def test_support_vector_classes(kernel, transform, chances, classes, device):
    net, sizes, pairs = Net(), [3, 1, 4, 2][:classes], classes * (classes - 1) // 2
    x = net.input(net.floats(40, 4), ["n", 4])
    common = {"classlabels_ints": [5, 2, 8, 1][:classes], "rho": numbers(net, pairs), "post_transform": transform}
    common |= machine(net, kernel, sum(sizes)) | {"outputs": 2}
    attrs = {"vectors_per_class": sizes, "coefficients": numbers(net, sum(sizes) * (classes - 1))}
    attrs |= {"prob_a": numbers(net, pairs), "prob_b": numbers(net, pairs)} if chances else {}
    linear = net.ml("SVMClassifier", x, coefficients=numbers(net, 4 * classes), **common)
    net.check([*net.ml("SVMClassifier", x, **common, **attrs), *linear], device)


@on_each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_steps_on_features(dtype, device):
    net = Net()
    x = net.input(np.vstack([net.floats(6, 3, scale=3).round(), [0, 0, 0], [-1, -2, -3]]).astype(dtype), ["n", 3])
    results = [net.ml("Normalizer", x, norm=norm) for norm in ("MAX", "L1", "L2")]
    results += [net.ml("Scaler", x, offset=numbers(net, count), scale=numbers(net, count)) for count in (1, 3)]
    results += [
        net.ml("ArrayFeatureExtractor", x, np.int64([[2], [0]])),
        net.ml("OneHotEncoder", x, cats_int64s=[3, -1, 0]),
    ]
    results.append(net.ml("FeatureVectorizer", x, x, inputdimensions=[2, 5]))
    if dtype == np.float32:
        results += [net.ml("Binarizer", x, threshold=1.0), net.ml("Imputer", x, imputed_value_floats=[9.0])]
        holes = net.Div(net.Mul(x, x), x)
        results.append(net.ml("Imputer", holes, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan))
    if dtype == np.int64:
        results.append(net.ml("Imputer", x, imputed_value_int64s=[7, 8, 9], replaced_value_int64=-1))
    net.check(results, device)


KINDS = {
    "strings": np.array(["b", "", "é", "a", "long one", "z", "?"], object),
    "int64s": np.int64([3, -(2**62), 0, 2**40, 7, 5, -1]),
    "floats": np.float32([0.5, np.nan, -np.inf, 0, 7, 2, -1]),
}


@pytest.mark.parametrize("values", KINDS)
@pytest.mark.parametrize("keys", KINDS)
def test_label_encoder(keys, values):
    net = Net()
    attrs = {f"keys_{keys}": KINDS[keys][:5].tolist(), f"values_{values}": KINDS[values][[6, 5, 4, 3, 0]].tolist()}
    net.check(net.ml("LabelEncoder", net.input(net.rng.choice(KINDS[keys], (6, 7))), **attrs), "native")


@pytest.mark.parametrize("largest", [9, 253, 254, 255, 4095, 4096])
def test_label_encoder_of_small_keys(largest):
    net, keys = Net(), [largest, 0, 5]
    x = np.int64([*keys, 1, -1, -2, largest - 1, largest + 1, largest + 2, 2**32, 2**63 - 1, -(2**63)])
    net.check(
        net.ml("LabelEncoder", net.input(x), keys_int64s=keys, values_floats=[1.5, 2.5, 3.5], default_float=9.0),
        "native",
    )


def test_other_encoders():
    net, names = Net(), KINDS["strings"][:4].tolist()
    words, places = net.input(KINDS["strings"]), net.input(np.int64([0, 3, 9, -1]))
    results = [net.ml("OneHotEncoder", words, cats_strings=names)]
    for x in (words, places):
        results.append(net.ml("CategoryMapper", x, cats_strings=names, cats_int64s=[9, 3, 4, 5], default_int64=8))
        results.append(net.ml("LabelEncoder", x, classes_strings=names, default_string="none", opset=1))
    net.check(results, "native")
    net = Net()
    tables = {"keys_tensor": np.float64([0.1, 2]), "values_tensor": np.int64([4, 5]), "default_tensor": np.int64([6])}
    tensors = {name: numpy_helper.from_array(array) for name, array in tables.items()}
    net.check(net.ml("LabelEncoder", net.input(np.float64([2, 0.1, np.float32(0.1)])), **tensors), "native")


def test_an_unknown_category_is_an_error_if_the_encoder_says_so():
    net = Net()
    x = net.input(np.array(["a"], object))
    model = strop.load(net.model(net.ml("OneHotEncoder", x, cats_strings=["b", "a"], zeros=0)).SerializeToString())
    assert model.run(["a"])[0].tolist() == [[0, 1]]
    with pytest.raises(strop.InputError, match="category is unknown"):
        model.run(["c"])


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [4, 2]}, {"classlabels_strings": ["no", "yes"]}], ids=str)
def test_a_session_gives_lists_of_dicts(labels):
    net = Net()
    x = net.input(net.floats(3, 2), ["n", 2])
    proto = net.model([net.Neg(x), net.ml("ZipMap", x, **labels)])
    data = onnx.shape_inference.infer_shapes(proto).SerializeToString()
    ours, oracle = drop_in.InferenceSession(data), session(data)
    name = oracle.get_outputs()[1].name
    for rows in (3, 3, 1, 0):
        feed = {x: net.floats(rows, 2)}
        assert ours.run(None, feed)[1] == ours.run([name], feed)[0] == oracle.run(None, feed)[1]
    assert [(y.type, y.shape) for y in ours.get_outputs()] == [(y.type, y.shape) for y in oracle.get_outputs()]


@pytest.mark.parametrize(
    ("op", "given", "attrs"),
    [
        ("DictVectorizer", {"b": 2.5, "x0": 1.0, "other": 3.0}, {"string_vocabulary": ["a", "b", "x0"]}),
        ("DictVectorizer", {7: 0.5}, {"int64_vocabulary": [1, 7]}),
        ("CastMap", {5: 1.5, 2: -2.5}, {}),
        ("CastMap", {3: 1.5, 1: 7.0}, {"map_form": "SPARSE", "max_map": 5, "cast_to": "TO_INT64"}),
        ("CastMap", {3: 1.5}, {"map_form": "SPARSE", "max_map": 4, "cast_to": "TO_STRING"}),
    ],
)
def test_maps_as_inputs(op, given, attrs):
    net, kinds = Net(), {str: onnx.TensorProto.STRING, int: onnx.TensorProto.INT64, float: onnx.TensorProto.FLOAT}
    key, value = (kinds[type(each)] for each in next(iter(given.items())))
    net.inputs.append(
        helper.make_value_info("x0", helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, [])))
    )
    data = net.model(net.ml(op, "x0", **attrs)).SerializeToString()
    ours, oracle = drop_in.InferenceSession(data), session(data)
    (expected,) = oracle.run(None, {"x0": given})
    for (got,) in (ours.run(None, {"x0": given}), ours.model.run(given), ours.model.run({"x0": given})):
        np.testing.assert_array_equal(got, expected, strict=True)
    assert ours.get_inputs()[0].type == oracle.get_inputs()[0].type
    with pytest.raises(strop.InputError, match="expected a dict"):
        ours.model.run("text")
