"""Maps, which are Python dicts at a model's edges."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice
from strop.formats.onnx.operators.ml.scores import Numbers, as_rows, listed, ml_operator
from strop.ir import TensorType, Value
from strop.operators import primitives as p
from strop.operators.classical import objects
from strop.operators.classical.objects import OBJECT
from strop.operators.tape import assume_equal


@ml_operator
def ZipMap(x: Value, *, classlabels_int64s: Numbers = (), classlabels_strings: Sequence[str] = ()) -> Value:
    x, labels = as_rows(x), listed(classlabels_int64s, classlabels_strings).tolist()
    assume_equal(x.shape[1], len(labels), f"has {len(labels)} labels for {x.type}")
    return objects.in_python(objects.zipped, [x], TensorType(OBJECT, x.shape[:1]), labels=labels)[0]


@ml_operator
def DictVectorizer(x: Value, *, int64_vocabulary: Numbers = (), string_vocabulary: Sequence[str] = ()) -> Value:
    keys, dtype = listed(int64_vocabulary, string_vocabulary).tolist(), _value_type(x)
    type, absent = TensorType(dtype, (1, len(keys))), "" if dtype == OBJECT else 0
    return objects.in_python(objects.map_values, [x], type, keys=keys, absent=absent, dtype=dtype)[0]


@ml_operator
def CastMap(x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Value:
    dtype = np.dtype(choice("cast_to", cast_to, {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": OBJECT}))
    keys, own = choice("map_form", map_form, {"DENSE": None, "SPARSE": range(max_map)}), _value_type(x)
    type = TensorType(dtype, (1, p.unknown_size() if keys is None else len(keys)))
    return objects.in_python(objects.cast_map, [x], type, keys=keys, own=own, dtype=dtype)[0]


def _value_type(x: Value) -> np.dtype:
    if not x.dtype.metadata:
        raise ModelError(f"takes a map that is an input of the model, not {x.type}")
    return x.dtype.metadata["values"]
