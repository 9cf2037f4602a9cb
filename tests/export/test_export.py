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


def test_a_shape_can_be_fixed(tmp_path):
    graph = strop.trace(lambda x: x + 1, strop.TensorType("float32", ("n", 3)))
    export = strop.compile(graph, tmp_path / "m.o", shapes={graph.inputs[0].name: (5, 3)})
    assert macros(export)["M_OUTPUT0_SHAPE"] == "{5, 3}"


def test_open_sizes_give_the_arena_and_the_shapes_and_are_checked(tmp_path):
    weights = np.random.default_rng(0).integers(-3, 4, (8, 3, 3, 4)).astype(np.float32)
    function = lambda x: p.convolve(p.maximum(x, 0.0), p.constant(weights), strides=(2, 2))  # noqa: E731
    graph = strop.trace(function, strop.TensorType("float32", (1, "rows", "columns", 4)))
    export = strop.compile(graph, tmp_path / "m.so")
    library, stated = ctypes.CDLL(export.code), macros(export)
    library.m_arena_bytes.restype = library.m_tensor_bytes.restype = ctypes.c_int64
    assert (stated["M_SIZE_ROWS"], stated["M_SIZE_COLUMNS"], stated["M_OUTPUT0_SHAPE"]) == ("0", "1", "{1, -1, -1, 8}")
    for rows, columns in ((3, 3), (4, 19), (41, 6)):
        x = np.random.default_rng(rows).integers(-9, 9, (1, rows, columns, 4)).astype(np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(np.maximum(x, 0), (3, 3), (1, 2))[:, ::2, ::2]
        want, sizes, shape = (
            np.einsum("nhwcij,oijc->nhwo", windows, weights),
            np.array([rows, columns]),
            np.zeros(4, int),
        )
        assert (
            library.m_tensor_bytes(*addresses(sizes), int(stated["M_OUTPUT0_NUMBER"]), *addresses(shape)) == want.nbytes
        )
        arena = fenced(np.zeros(library.m_arena_bytes(*addresses(sizes)), np.uint8), True)
        y = fenced(np.zeros(shape, np.float32), True)
        assert library.m_run(*addresses(sizes, arena, x, y)) == 0
        np.testing.assert_array_equal(y, want, strict=True)
    for sizes, cause in (([0, 5], "at least 1"), ([2**40, 2**40], "at most"), ([2**14, 2**14], "at most")):
        status = library.m_run(*addresses(given := np.array(sizes)), None, None, None)
        assert cause in export.contract.problems[status - 1] and library.m_arena_bytes(*addresses(given)) == -status


def test_sizes_that_break_an_assumption_are_refused_by_the_run(tmp_path):
    from onnx import helper

    x, y, z = (helper.make_tensor_value_info(name, 1, [name + "s"]) for name in "xyz")
    model = helper.make_model(helper.make_graph([helper.make_node("Add", ["x", "y"], ["z"])], "g", [x, y], [z]))
    export = strop.compile(model.SerializeToString(), tmp_path / "m.so")
    status = ctypes.CDLL(export.code).m_run(*addresses(sizes := np.array([3, 4])), None, None, None, None)
    assert "do not suit" in export.contract.problems[status - 1], sizes


def test_the_callers_parallel_for_gets_the_parts_in_any_order(tmp_path):
    rng, calls = np.random.default_rng(0), []
    x, weights = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((96, 256), (256, 192)))
    graph = strop.trace(lambda x: p.contract(x, p.constant(weights)), x)
    export = strop.compile(graph, tmp_path / "m.so", threads=3)
    task_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_ssize_t)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, task_type, ctypes.c_void_p, ctypes.c_ssize_t)
    def backwards(user, task, context, parts):
        calls.append((user, parts > 1))
        for part in reversed(range(parts)):
            task(context, part)

    library, arena = ctypes.CDLL(export.code), fenced(np.zeros(export.contract.arena_bytes, np.uint8), False)
    shared, alone = np.zeros((2, 96, 192), np.float32)
    assert library.m_run_parallel(backwards, ctypes.c_void_p(77), *addresses(arena, x, shared)) == 0
    assert library.m_run(*addresses(arena, x, alone)) == 0
    assert set(calls) == {(77, True)} and shared.tolist() == alone.tolist() == (x @ weights).tolist()


def test_a_wasm_module_holds_its_weights_narrow(tmp_path):
    import wasmtime

    rng = np.random.default_rng(0)
    values = [rng.integers(-100, 156, 5000), rng.standard_normal(77), rng.standard_normal(9000).astype(np.float16)]
    values += [rng.choice([0.0, -0.0, 3.0], 300), rng.integers(-(2**20), 2**20, 50)]
    tables = [each.astype(np.float32) for each in values]
    graph = strop.trace(lambda x: p.concat([x * p.constant(each) for each in tables], 0), np.ones(1, np.float32))
    export = strop.compile(graph, tmp_path / "m.wasm", target="wasmsimd")
    assert export.code.stat().st_size < 5000 + 2 * 9000 + 5000 < export.contract.weight_bytes / 2
    store = wasmtime.Store()
    exports = wasmtime.Instance(store, wasmtime.Module.from_file(store.engine, export.code), []).exports(store)
    memory, want = exports["memory"], np.concatenate(tables).tobytes()
    start = memory.grow(store, 4) << 16
    memory.write(store, np.float32(1).tobytes(), start)
    for _ in range(2):
        assert exports["m_run"](store, start + (2 << 16), start, start + 64) == 0
        assert memory.read(store, start + 64, start + 64 + len(want)) == want


@pytest.mark.parametrize(
    ("triple", "cpu", "target"),
    [
        ("x86_64-windows-msvc", None, "sse2"),
        ("x86_64-linux-gnu", "haswell", "avx2"),
        ("x86_64-linux-gnu", "alderlake", "avxvnni"),
        ("x86_64-linux-gnu", "skylake-avx512", "avx512f"),
        ("x86_64-linux-gnu", "znver4", "avx512vnni"),
        ("aarch64-linux-android", None, "neon"),
        ("aarch64-linux-android", "cortex-a76", "neondot"),
        ("arm64-apple-macos", "apple-m2", "neoni8mm"),
    ],
)
def test_a_cpu_gets_the_best_target_that_it_has(tmp_path, triple, cpu, target):
    assert strop.compile(INT8, tmp_path / "m.o", triple=triple, cpu=cpu).contract.target == target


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
        ("m.so", ["--target", "avx2", "--triple", "x86_64-windows-msvc"], "must end in"),
        ("m.o", ["--target", "avx2", "--triple", "aarch64-linux-android"], "is for x86_64"),
        ("m.o", ["--triple", "thumbv7em-none-eabihf", "--cpu", "cortex-m4+nofp"], "no floating-point unit"),
        ("m.o", ["--triple", "thumbv7em-none-eabi", "--cpu", "cortex-m4+nothing"], "not a recognized feature"),
        ("m.wasm", ["--target", "wasmsimd", "--threads", "2"], "one thread"),
        ("m.o", ["--triple", "android"], "a triple is like"),
        ("m.o", ["--prefix", "a b"], "prefix"),
        ("m.o", ["--cpu", "cortex-m4"], "needs a triple"),
        ("m.o", ["--triple", "riscv32-none-elf", "--cpu", "cortex-m4"], "not a recognized processor"),
        ("m.o", ["--triple", "armeb-none-eabi"], "little-endian"),
    ],
)
def test_bad_options_write_nothing(tmp_path, name, options, cause):
    outcome = command("compile", INT8, "-o", tmp_path / name, *options)
    assert (outcome.status, cause in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_wasm_file_needs_no_target(tmp_path):
    assert command("compile", INT8, "-o", tmp_path / "m.wasm", "--json").json["target"] == "wasmsimd"
