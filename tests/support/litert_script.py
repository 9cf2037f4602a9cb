"""One script for any `Interpreter` class, which notes every result and the type of every exception."""

import numpy as np
from tflite_models import assert_same, random_like, tensor


def transcript(module, data, kernels="BUILTIN_REF", batch=None, inner=True):
    notes, rng = [], np.random.default_rng(0)

    def note(label, action):
        try:
            notes.append((label, action()))
        except (RuntimeError, TypeError, ValueError) as error:
            notes.append((label, type(error)))

    def fresh(detail):
        return random_like(tensor(detail["dtype"], detail["shape"]), rng)

    def run(label):
        for detail in interpreter.get_input_details():
            value = fresh(detail)
            interpreter.set_tensor(detail["index"], value)
            value[...] = 0  # it was copied
        interpreter.invoke()
        note(label, lambda: [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()])

    def describe(label):
        note(f"{label} inputs", interpreter.get_input_details)
        note(f"{label} outputs", interpreter.get_output_details)
        note(f"{label} tensors", lambda: interpreter.get_tensor_details()[:count])  # LiteRT's scratch comes after

    note("no model", module.Interpreter)
    note("no file", lambda: module.Interpreter("no such file"))
    note("not a model", lambda: module.Interpreter(model_content=b"not a model at all"))
    note("no threads", lambda: module.Interpreter(model_content=data, num_threads=0))
    interpreter = module.Interpreter(
        model_content=data,
        num_threads=1,
        experimental_op_resolver_type=module.OpResolverType[kernels],
        experimental_preserve_all_tensors=inner,
    )
    count, first = len(interpreter.get_tensor_details()), interpreter.get_input_details()[0]
    index, shape = first["index"], first["shape"].tolist()
    describe("declared")
    note("operators", interpreter._get_ops_details)
    note("subgraphs", interpreter.num_subgraphs)
    note("signatures", interpreter.get_signature_list)
    note("early invoke", interpreter.invoke)
    note("early set", lambda: interpreter.set_tensor(index, fresh(first)))
    note("early get", lambda: interpreter.get_tensor(index))
    note("allocate", interpreter.allocate_tensors)
    describe("allocated")
    note("wrong type", lambda: interpreter.set_tensor(index, np.zeros(shape, np.float64)))
    note("wrong rank", lambda: interpreter.set_tensor(index, fresh(first)[None]))
    note("wrong index", lambda: interpreter.get_tensor(10**6))
    note("negative index", lambda: interpreter.set_tensor(-1, fresh(first)))
    note("wrong subgraph", lambda: interpreter.get_tensor(0, 99))
    note("strict resize", lambda: interpreter.resize_tensor_input(index, [*shape, 2], strict=True))
    note("unknown signature", lambda: interpreter.get_signature_runner("no such key"))
    run("first")
    interpreter.resize_tensor_input(index, shape)
    run("second, with nothing to allocate")
    interpreter.tensor(index)()[...] = fresh(first)
    if inner:
        results = [i for op in notes[7][1] for i, type in zip(op["outputs"], op["result_types"]) if type != np.object_]
        note("inner tensors", lambda: [interpreter.get_tensor(i) for i in results])
    interpreter.invoke()
    note("through views", lambda: [interpreter.tensor(d["index"])().copy() for d in interpreter.get_output_details()])
    interpreter.reset_all_variables()
    run("after a reset")
    for key in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(key)
        note(f"{key} inputs", runner.get_input_details)
        note(f"{key} with none", runner)
        notes.append((key, runner(**{name: fresh(detail) for name, detail in runner.get_input_details().items()})))
        note(f"{key} outputs", runner.get_output_details)
        del runner
    if batch:
        interpreter.resize_tensor_input(index, [batch, *shape[1:]])
        note("invoke after a resize", interpreter.invoke)
        interpreter.allocate_tensors()
        describe("resized")
        run("a batch")
    return notes


def assert_equal(actual, expected, tolerance=1e-5, where="notes"):
    assert type(actual) is type(expected), where
    if isinstance(expected, np.ndarray):
        try:
            assert_same([actual], [expected], tolerance)
        except AssertionError as error:
            raise AssertionError(f"{where}: {error}") from None
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_equal(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for i, pair in enumerate(zip(actual, expected)):
            assert_equal(*pair, tolerance, f"{where}[{expected[0] if isinstance(expected[0], str) else i}]")
    else:
        assert actual == expected, where
