"""`.pt2` files that are written here, without PyTorch, against NumPy. The suites have files of PyTorch's own."""

import io
import json
import zipfile

import numpy as np
import pytest

import strop

ROWS = {"as_expr": {"expr_str": "Symbol('s0', positive=True, integer=True)", "hint": {"as_int": 2}}}
WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4) - 5


def meta(*shape, strides=None):
    hints = [2 if size is ROWS else size for size in shape]
    strides = strides or [int(np.prod(hints[axis + 1 :])) for axis in range(len(shape))]
    sizes, strides = ([each if each is ROWS else {"as_int": each} for each in sizes] for sizes in (shape, strides))
    return {"dtype": 7, "layout": 7, "sizes": sizes, "strides": strides, "storage_offset": {"as_int": 0}}


def tensor(name):
    return {"as_tensor": {"name": name}}


def node(op, result, *args):
    inputs = [{"name": "", "kind": 1, "arg": tensor(x) if isinstance(x, str) else {"as_int": x}} for x in args]
    return {"target": f"torch.ops.aten.{op}", "inputs": inputs, "outputs": [tensor(result)]}


def archive(guards=(), stored=None, last="relu_.default"):
    """A linear layer, of whose result one column is changed in place through a view."""
    graph = {
        "inputs": [tensor("w"), tensor("x")],
        "outputs": [tensor("y")],
        "nodes": [node("linear.default", "y", "x", "w"), node("select.int", "c", "y", 1, -1), node(last, "d", "c")],
        "tensor_values": {"w": meta(3, 4), "x": meta(ROWS, 4), "y": meta(ROWS, 3), "c": meta(ROWS), "d": meta(ROWS)},
    }
    signature = {
        "input_specs": [{"parameter": {"parameter_name": "weight"}}, {"user_input": {}}],
        "output_specs": [{"user_output": {}}],
    }
    program = {
        "graph_module": {"graph": graph, "signature": signature},
        "schema_version": {"major": 8},
        "range_constraints": {"s0": {"min_val": 2, "max_val": 50}},
        "guards_code": list(guards),
    }
    entry = {"path_name": "weight_0", "use_pickle": False, "tensor_meta": meta(3, 4, strides=[1, 3])} | (stored or {})
    with zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
        packed.writestr("m/data/weights/weight_0", WEIGHT.T.tobytes())
        packed.writestr("m/data/weights/model_weights_config.json", json.dumps({"config": {"weight": entry}}))
        packed.writestr("m/data/constants/model_constants_config.json", json.dumps({"config": {}}))
        packed.writestr("m/models/model.json", json.dumps(program))
        packed.writestr("m/byteorder", "little")
    return file.getvalue()


def test_a_file_runs_at_any_size_that_it_allows():
    model = strop.load(archive(["L['x'].size()[0] % 5 != 0"]))
    for rows in (1, 2, 49):
        x = np.random.default_rng(rows).integers(-9, 9, (rows, 4)).astype(np.float32)
        expected = x @ WEIGHT.T
        expected[:, -1] = np.maximum(expected[:, -1], 0)
        np.testing.assert_array_equal(model.run(x)[0], expected)
    for rows, problem in [(51, "50 at most"), (10, "% 5 != 0")]:
        with pytest.raises(strop.InputError, match=problem):
            model.run(np.zeros((rows, 4), np.float32))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"stored": {"use_pickle": True}}, "runs no code"),
        ({"stored": {"tensor_meta": meta(3, 4, strides=[5, 1])}}, "do not hold"),
        ({"stored": {"path_name": "../elsewhere"}}, "lacks"),
        ({"stored": {"tensor_meta": None}}, "damaged"),
        ({"guards": ["__import__('os').getcwd()"]}, "cannot read"),
        ({"last": "no_such.default"}, "unsupported operators: aten.no_such.default"),
    ],
)
def test_a_bad_file_is_refused(changes, problem):
    with pytest.raises(strop.ModelError, match=problem):
        strop.load(archive(**changes))
