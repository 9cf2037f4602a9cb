"""Exported code, called as a device would call it."""

import ctypes
import re

import numpy as np
import pytest
from commands import HOSTILE, INT8
from commands import strop as command
from guarded import fenced, noise

import strop
from strop.ir import Variable
from strop.operators import primitives as p


def macros(export):
    return dict(re.findall(r"^#define (\w+) (.*)", export.header.read_text(), re.MULTILINE))


def addresses(*arrays):
    return [ctypes.c_void_p(array.ctypes.data) for array in arrays]


@pytest.mark.parametrize("at_end", [False, True])
def test_a_library_runs_in_exactly_the_stated_arena(tmp_path, at_end):
    export, model = strop.compile(INT8, tmp_path / "libdigits.so"), strop.load(INT8, threads=1)
    stated, x = macros(export), noise(np.random.default_rng(0), model.inputs[0].shape, "int8")
    sizes = [int(stated[f"DIGITS_{name}_BYTES"]) for name in ("ARENA", "OUTPUT0")]
    arena, y = (fenced(np.zeros(size, np.int8), at_end) for size in sizes)
    assert ctypes.CDLL(export.code).digits_run(*addresses(arena, kept := fenced(x, at_end), y)) == 0
    assert y.tolist() == model.run(kept)[0].ravel().tolist()
    assert (stated["DIGITS_INPUT0_SHAPE"], stated["DIGITS_INPUT0_ZERO_POINT"]) == ("{1, 16, 16, 1}", "(-128)")
    assert np.float32(stated["DIGITS_INPUT0_SCALE"][:-1]) == model.inputs[0].quantization.scale[0]


def test_state_lives_in_the_callers_memory_and_checks_give_a_status(tmp_path):
    total = Variable("total", np.array([10, 20], np.int32))

    def accumulate(x):
        p.check(x >= 0, HOSTILE)
        p.write_state(total, result := p.read_state(total) + x)
        return result

    export = strop.compile(strop.trace(accumulate, strop.TensorType("int32", (2,))), tmp_path / "a.so", prefix="sum")
    library, x, y = ctypes.CDLL(export.code), np.array([1, 2], np.int32), np.zeros(2, np.int32)
    arena, first, second = (
        np.zeros(int(macros(export)[f"SUM_{n}_BYTES"]), np.uint8) for n in ("ARENA", "STATE", "STATE")
    )
    for state, runs, expected in ((first, 3, [13, 26]), (second, 1, [11, 22]), (first, 1, [11, 22])):
        library.sum_reset(*addresses(state))
        assert not any(library.sum_run(*addresses(arena, state, x, y)) for _ in range(runs))
        assert y.tolist() == expected
    assert library.sum_run(*addresses(arena, first, negative := -x, y)) == 1, negative
    assert macros(export)["SUM_MESSAGES"].count('"') == 4


def test_shapes_must_be_fixed(tmp_path):
    graph = strop.trace(lambda x: x + 1, strop.TensorType("float32", ("n", 3)))
    with pytest.raises(strop.InputError, match="--shape"):
        strop.compile(graph, tmp_path / "m.o")
    export = strop.compile(graph, tmp_path / "m.o", shapes={graph.inputs[0].name: (5, 3)})
    assert macros(export)["M_OUTPUT0_SHAPE"] == "{5, 3}"


def test_a_shape_from_data_is_refused_with_its_node(tmp_path):
    from onnx import helper

    x, y = (helper.make_tensor_value_info(name, type, shape) for name, type, shape in (("x", 1, [4]), ("y", 7, None)))
    model = helper.make_model(helper.make_graph([helper.make_node("NonZero", ["x"], ["y"], "finder")], "g", [x], [y]))
    with pytest.raises(strop.ModelError, match=r"finder.*depends on the data"):
        strop.compile(model.SerializeToString(), tmp_path / "m.o")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("m.exe", [], "must end in"),
        ("m.wasm", ["--target", "neon"], "must end in"),
        ("m.o", ["--target", "z80"], "unknown target"),
        ("m.o", ["--prefix", "a b"], "prefix"),
        ("m.o", ["--cpu", "cortex-m4"], "needs a triple"),
        ("m.o", ["--triple", "riscv32-none-elf", "--cpu", "cortex-m4"], "not a recognized processor"),
        ("m.o", ["--triple", "armeb-none-eabi"], "little-endian"),
    ],
)
def test_bad_options_write_nothing(tmp_path, name, options, cause):
    outcome = command("compile", INT8, "-o", tmp_path / name, *options)
    assert (outcome.status, cause in outcome.err, list(tmp_path.iterdir())) == (2, True, [])
