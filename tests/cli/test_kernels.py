"""The microkernel catalogue, from the command line and from Python. What needs qemu is in suites/."""

from dataclasses import replace

import numpy as np
import pytest
from commands import strop
from kernel_assembly import assert_parameters_are_real

from strop import InputError
from strop.kernels.cursor import Cursor
from strop.kernels.loops.general import Loops
from strop.simd.targets import find_target
from strop.tools.microkernels import Microkernel, find_kernels, sweep
from strop.tools.microkernels.families import FAMILIES

LEAKY = "scalar_x4 sse_x8 sse41_x4 avx_x16 avx512f_x32 wasm_x2 wasmsimd_bitselect_x8 wasmsimd_minmax_x4"
MAXIMA = "scalar_u3_acc3 sse_u16_acc2 avx_u24_acc3 avx512f_u64_acc4 wasm_u4_acc2"
NAMES = [f"xnn_f32_vlrelu_ukernel__{each}" for each in LEAKY.split()] + [
    f"xnn_f32_rmax_ukernel__{each}" for each in [*MAXIMA.split(), "wasmsimd_minmax_u8", "wasmsimd_pminmax_u16_acc4"]
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_gives_the_instructions_and_passes(name):
    assert_parameters_are_real(name)
    status = sweep.check_kernel(Microkernel(name)).status
    assert status == "passed" or (status == "not run" and "avx512f" in name)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_on_this_cpu(family):
    outcome = sweep.check_kernel(find_kernels(f"f32-{family}-{find_target('host').name}")[1])
    assert outcome.status == "passed", outcome.detail


@pytest.mark.parametrize("target", ["scalar-u2", "wasmsimd-u8"])
@pytest.mark.parametrize("step", [-1, 1])
def test_a_load_just_outside_the_input_fails(monkeypatch, target, step):
    generate = Loops.generate

    def stray(self, at):
        place = at.places[1] + (at.fn.sizes["n"] if step > 0 else step)
        at.fn.assign(f"load volatile float, {place}")
        generate(self, at)

    monkeypatch.setattr(Loops, "generate", stray)
    outcome = strop("kernels", "test", f"f32-vneg-{target}", "--json")
    assert (outcome.status, outcome.json[0]["status"]) == (1, "failed")


def test_a_wrong_value_or_a_stray_store_fails(monkeypatch):
    kernel = Microkernel("f32-rmax-scalar-u2-acc2")
    kernel.loops = replace(kernel.loops, kind="min")
    assert "element 0 is" in sweep.check_kernel(kernel).detail
    store = Cursor.store
    monkeypatch.setattr(Cursor, "store", lambda at, x, lanes: (store(at, x, lanes), at.places[1].store(x)))
    assert "outside its output" in sweep.check_kernel(Microkernel("f32-vneg-scalar-u1")).detail


def test_a_kernel_that_nothing_runs_is_not_passed(monkeypatch):
    monkeypatch.setattr(sweep, "runs_here", lambda target: False)
    kernel = Microkernel("f32-vadd-avx512f-u32")
    assert sweep.check_kernel(kernel).status == "not run"
    kernel.loops = replace(kernel.loops, vectors=4)  # the assembly stays that of two
    assert sweep.check_kernel(kernel).status == "failed"


def test_strategies_differ_only_on_nan_and_zeros():
    x = [1, np.nan, 3, 2, -1]
    assert np.isnan(Microkernel("f32-rmax-scalar-u2-acc2")(x))
    assert np.isnan(Microkernel("f32-rmax-wasmsimd-minmax-u4")(x))
    assert Microkernel("f32-rmax-wasmsimd-pminmax-u4")(x) == 3
    for strategy, signs in {"": [True, True], "-bitselect": [True, False], "-minmax": [False, False]}.items():
        kernel = Microkernel(f"f32-vlrelu-scalar{strategy}-x2")
        assert [np.signbit(kernel(-0.0, slope)) for slope in (0.5, -0.5)] == signs


@pytest.mark.parametrize("target", ["scalar", "wasmsimd"])
def test_a_kernel_is_a_callable(target):
    x, add = np.arange(30).reshape(5, 6).T, Microkernel(f"f32-vadd-{target}-u4")
    np.testing.assert_array_equal(add(x, x), np.float32(2 * x), strict=True)
    assert add([], []).shape == (0,)
    assert Microkernel(f"f32-rsum-{target}-u8-acc2")(x) == 435
    for operands in [(), (x,), (x, x.T), (x, x * 1j), ("a", "b")]:
        with pytest.raises(InputError, match="takes 2 real array"):
            add(*operands)


def test_the_commands_read_a_yaml_file(tmp_path):
    path = tmp_path / "list.yaml"
    path.write_bytes(
        b"\xef\xbb\xbf# two\r\n\r\n- name: f32-rmin-rvv-u2v\r\n  init: x\r\n\r\n- name: f32-vabs-scalar-u2\r\n"
    )
    assert [(row["target"], row["unroll"]) for row in strop("kernels", "list", path, "--json").json] == [
        ("rvv", "2v"),
        ("scalar", "2"),
    ]
    assert "vl2re32.v" in strop("kernels", "show", path).out
    path.write_bytes(path.read_bytes().replace(b"rvv-u2v", b"wasmsimd-u8"))
    assert "2 passed" in strop("kernels", "test", path).out
    emulated, native = strop("kernels", "bench", path, "--seconds", 0, "--json").json
    assert emulated["seconds"] is None and native["seconds"] > 0
    assert "not timed" in strop("kernels", "bench", path, "--seconds", 0).out
    assert "f32-vsigmoid" in strop("kernels", "list").out


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("rmax", "expected a name"),
        ("f32-gemm-sse-u4", "the families are"),
        ("f32-rmax-mmx-u4", "unknown target"),
        ("f32-rmax-avx-u12", "multiple of 8"),
        ("f32-rmax-avx-u8000", "up to 128"),
        ("f32-rmax-avx-u8-acc2", "only 1 vector"),
        ("f32-rmax-avx-u2v", "vector registers"),
        ("f32-rmax-rvv-u3v", "1v, 2v"),
        ("f32-vadd-avx-u16-acc2", "only reductions"),
        ("f32-rmax-neon-bitselect-u4", "minmax, pminmax"),
        ("missing.yaml", "No such file"),
    ],
)
def test_a_bad_name_is_refused(name, reason):
    outcome = strop("kernels", "test", name)
    assert outcome.status == 2 and reason in outcome.err


@pytest.mark.parametrize("text", [b"", b"name: x", b"- init: x", b"- name: [x]", b"- {", b"\xff\x00"])
def test_a_bad_file_is_refused(tmp_path, text):
    (tmp_path / "bad.yaml").write_bytes(text)
    outcome = strop("kernels", "list", tmp_path / "bad.yaml")
    assert outcome.status == 2 and "bad.yaml" in outcome.err
