"""Pipelines of scikit-learn, LightGBM and XGBoost, trained here and exported as their users would."""

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from ort_oracle import session
from sklearn import datasets, ensemble, linear_model, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.mixture import GaussianMixture
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from strop.compat.onnxruntime import InferenceSession

pytestmark = pytest.mark.filterwarnings("ignore")


def wine():
    data = datasets.load_wine()
    return data.data.astype(np.float32), data.target_names[data.target].astype(object)


def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return x.astype(np.float32), y


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    return x[:600].astype(np.float32), y[:600]


def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return x.astype(np.float32), y


def with_holes(load):
    def holed():
        x, y = load()
        return np.where(np.random.default_rng(0).random(x.shape) < 0.15, np.nan, x), y

    return holed


def two_targets():
    x, y = diabetes()
    return x, np.column_stack([y, x[:, 2] * 100])


def passengers():
    """Odd rows, which training never sees, have a port of their own."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.uniform(1, 80, 400), "fare": rng.exponential(30, 400)}, dtype=np.float32)
    table["deck"], table["seat"] = rng.integers(1, 4, 400), rng.choice(["aisle", "window", "über"], 400)
    table["port"] = np.where(np.arange(400) % 14 == 1, "new", rng.choice(list("CQS"), 400))
    survived = (table.age < 20) | (table.seat == "aisle") ^ (rng.random(400) < 0.2)
    table.loc[::7, "age"] = np.nan
    return table.astype({"seat": object, "port": object}), np.where(survived, "yes", "no")


def reviews():
    rng = np.random.default_rng(0)
    words = [
        "Good",
        "bad",
        "the",
        "plot",
        "was",
        "not",
        "very",
        "fine,",
        "dull!",
        "actors",
        "GREAT",
        "film",
        "café",
        "10/10",
    ]
    texts = np.array([" ".join(rng.choice(words, rng.integers(12))) for _ in range(200)], object)
    return texts, np.array([int("Good" in text) for text in texts])


def columns(encoder):
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    return make_column_transformer((numbers, ["age", "fare"]), (encoder, ["seat", "port"]), remainder="passthrough")


def scaled(*steps):
    return make_pipeline(StandardScaler(), *steps)


FEW, QUIET = {"n_estimators": 20, "random_state": 0}, {"n_jobs": 1, "verbose": -1}
PIPELINES = {
    "logistic": (cancer, scaled(linear_model.LogisticRegression())),
    "softmax": (wine, make_pipeline(preprocessing.MinMaxScaler(), SelectKBest(k=6), linear_model.LogisticRegression())),
    "ridge": (
        with_holes(two_targets),
        make_pipeline(SimpleImputer(), preprocessing.PolynomialFeatures(), linear_model.Ridge()),
    ),
    "linear svm": (digits, svm.LinearSVC()),
    "svm": (wine, scaled(PCA(5), svm.SVC())),
    "svm with probabilities": (digits, svm.SVC(probability=True, random_state=0)),
    "polynomial svr": (diabetes, make_pipeline(preprocessing.RobustScaler(), svm.SVR(kernel="poly"))),
    "one class": (cancer, scaled(svm.OneClassSVM())),
    "calibrated": (cancer, scaled(CalibratedClassifierCV(svm.LinearSVC(), cv=2))),
    "tree": (wine, DecisionTreeClassifier(random_state=0)),
    "forest": (digits, make_pipeline(preprocessing.Normalizer(), ensemble.RandomForestClassifier(**FEW))),
    "binary forest": (cancer, ensemble.ExtraTreesClassifier(**FEW)),
    "forest of two targets": (two_targets, ensemble.RandomForestRegressor(**FEW)),
    "doubles": (lambda: datasets.load_diabetes(return_X_y=True), scaled(linear_model.Ridge())),
    "boosting": (wine, ensemble.GradientBoostingClassifier(**FEW)),
    "histogram boosting": (with_holes(cancer), ensemble.HistGradientBoostingClassifier(max_iter=20)),
    "adaboost": (wine, ensemble.AdaBoostClassifier(n_estimators=5, random_state=0)),
    "isolation": (cancer, ensemble.IsolationForest(n_estimators=3, random_state=0)),
    "one against the rest": (
        wine,
        scaled(OneVsRestClassifier(linear_model.SGDClassifier(loss="log_loss", random_state=0))),
    ),
    "bayes": (wine, make_pipeline(preprocessing.KBinsDiscretizer(3, encode="ordinal"), GaussianNB())),
    "neighbours": (wine, scaled(KNeighborsClassifier())),
    "perceptron": (wine, scaled(MLPClassifier((16,), max_iter=50, random_state=0))),
    "clusters": (wine, scaled(KMeans(3, random_state=0))),
    "mixture": (wine, scaled(GaussianMixture(2, random_state=0))),
    "one-hot table": (
        passengers,
        make_pipeline(columns(OneHotEncoder(handle_unknown="ignore")), ensemble.RandomForestClassifier(**FEW)),
    ),
    "ordinal table": (
        passengers,
        make_pipeline(
            columns(OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)),
            linear_model.LogisticRegression(),
        ),
    ),
    "word counts": (reviews, make_pipeline(CountVectorizer(), MultinomialNB())),
    "tf-idf": (reviews, make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression())),
    "lightgbm": (with_holes(cancer), lightgbm.LGBMClassifier(**FEW, **QUIET)),
    "lightgbm classes": (wine, lightgbm.LGBMClassifier(**FEW, **QUIET)),
    "lightgbm categories": (
        digits,
        lightgbm.LGBMRegressor(**FEW, **QUIET, categorical_column=[20, 21, 36, 43], min_data_per_group=5),
    ),
    "lightgbm poisson": (diabetes, lightgbm.LGBMRegressor(**FEW, **QUIET, objective="poisson")),
    "xgboost": (with_holes(cancer), xgboost.XGBClassifier(**FEW, n_jobs=1)),
    "xgboost classes": (digits, xgboost.XGBClassifier(**FEW, n_jobs=1)),
    "xgboost regression": (with_holes(diabetes), xgboost.XGBRegressor(**FEW, n_jobs=1)),
}


def exported(estimator, x):
    library = type(estimator).__module__.partition(".")[0]
    if library != "sklearn":
        convert = getattr(onnxmltools, f"convert_{library}")
        return convert(estimator, initial_types=[("x", FloatTensorType([None, x.shape[1]]))]).SerializeToString()
    proto = skl2onnx.to_onnx(estimator, x[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    for node in proto.graph.node:
        if node.op_type == "StringNormalizer":  # ONNX Runtime's default locale may not be installed
            node.attribute.add(name="locale", type=3, s=b"C.UTF-8")
    return proto.SerializeToString()


def assert_agree(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert type(got) is type(wanted)
        if isinstance(wanted, list):
            assert [list(row) for row in got] == [list(row) for row in wanted]
            got, wanted = (np.array([list(row.values()) for row in rows]) for rows in (got, wanted))
        if wanted.dtype.kind == "f":
            span = np.ptp(wanted) if wanted.size > 1 else max(1, abs(wanted).max())
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * span, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("name", PIPELINES)
def test_agrees_with_onnx_runtime(name):
    load, estimator = PIPELINES[name]
    x, y = load()
    data = exported(estimator.fit(x[::2], y[::2]), x)
    ours, oracle = InferenceSession(data), session(data)
    assert [(each.name, each.type) for each in ours.get_inputs() + ours.get_outputs()] == [
        (each.name, each.type) for each in oracle.get_inputs() + oracle.get_outputs()
    ]
    for rows in (x, x[1:2], x[3:4]):
        if isinstance(rows, pd.DataFrame):
            feed = {column: rows[[column]].to_numpy() for column in rows}
        else:
            feed = {oracle.get_inputs()[0].name: rows}
        assert_agree(ours.run(None, feed), oracle.run(None, feed))


def test_dicts_of_features():
    x, y = diabetes()
    records = [{f"f{i}": float(value) for i, value in enumerate(row) if value > 0} for row in x[:50]]
    kinds = skl2onnx.common.data_types
    declared = [("x", kinds.DictionaryType(kinds.StringTensorType([1]), kinds.FloatTensorType([1])))]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(records, y[:50])
    data = skl2onnx.convert_sklearn(pipeline, initial_types=declared).SerializeToString()
    ours, oracle = InferenceSession(data), session(data)
    for record in records[:5]:
        assert_agree(ours.run(None, {"x": record}), oracle.run(None, {"x": record}))
