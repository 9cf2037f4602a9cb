"""Every target against the host. With STROP_LONG=1, each takes every value test and model, not a share of them."""

import os
import re
import subprocess
from pathlib import Path
from statistics import geometric_mean

import arm_cycles
import inner_loops
import instructions
import numpy as np
import pytest
from candidates import CASES, MODES, draw, sweep
from guarded import ALL_TARGETS, noise

import strop
from strop.operators import primitives as p
from strop.simd.targets import TARGETS, find_target, runs_here
from strop.tools.verify.value_tests import read_list

LONG = bool(os.environ.get("STROP_LONG"))
RUNNABLE = ["scalar", *[name for name, t in TARGETS.items() if runs_here(t) or not re.match("avx512|avxvnni", name)]]
M4, M55 = "thumbv7em-none-eabi:cortex-m4", "thumbv8.1m.main-none-eabi:cortex-m55"
EMULATED = [*[name for name, target in TARGETS.items() if target.architecture != "x86_64"], M4, M55]
MODELS = ["microwakeword_okay_nabu_int8", "blazeface_short_f16", "mobilenet_v2_224_int8", "mobilenet_v2_224_uint8"]
# For each target, instructions that it must use, and a pattern for those of later ones.
INSTRUCTIONS = {
    "scalar": ("", r"\b(add|mul)ps|pmadd|\bv\w+\s+%"),
    "sse": ("mulps", r"\b(p(?!ush|op|refetch|ause)\w+|\w+[sp]d|movdq\w+|cvt\w*dq\w*)\s.*%xmm"),
    "sse2": ("mulps pmaddwd", r"\b(pshufb|pmulld|round[sp]s|p?blendv\w+|pmov[sz]x\w+|pm(in|ax)sd)\b"),
    "sse41": ("pmaddwd roundps pshufb", "%ymm"),
    "avx": ("vmulps vpmaddwd", r"vfn?m(add|sub)|vcvtph2ps|vpbroadcast|vp(add|madd|mul|shufb)\w*\s.*%ymm"),
    "avx2": ("vfmadd vpmaddwd vpshufb vcvtph2ps", "%zmm|vpdp|vpmaddubsw"),
    "avxvnni": ("vfmadd vpdpbusd", "%zmm"),
    "avx512f": ("vfmadd vpmaddwd vscalefps %zmm", r"vpdp|vperm[it]?2?b\b"),
    "avx512vnni": ("vpdpbusd %zmm", r"vperm[it]?2?b\b"),
    "avx512vbmi": ("vpdpbusd %zmm vperm", r"vpshldd|vpcompressb|gf2p8"),
    "neon32": ("vmull.s8 vmlal.s8 vpadal.s16 vqmovn", r"\b(vfma|[su]div|vcvt[bt]?\.f32\.f16)\b"),
    "neon": ("fmla smlal sadalp tbl fcvtl", r"\b[su]dot\b"),
    "neoni8mm": ("fmla smmla", r"\b(bfmmla|ptrue)\b"),
    "neondot": ("fmla sdot", r"\b(usdot|smmla)\b"),
    "rvv": ("vfmacc vwmacc vluxei vlenb", r"\b(sh[123]add|vfwcvt\.f\.f\.v.*e16|clz|andn)\b"),
    "wasm": ("f32.mul", "v128"),
    "wasmsimd": ("f32x4.mul i32x4.dot_i16x8_s i8x16.swizzle", "relaxed"),
    "wasmrelaxed": ("f32x4.relaxed_madd relaxed_dot_i8x16_i7x16_add_s relaxed_trunc", "f16x8"),
    M4: ("smlad sxtb16", r"\tv\w+"),
    M55: ("vmlava.s8 vfma.f32", r"\bvld[1]\b"),
}


@pytest.fixture(params=[*RUNNABLE, M4, M55, "rvv 256", "rvv 512"])
def target(request, monkeypatch):
    name, _, bits = request.param.partition(" ")
    monkeypatch.setenv("STROP_RVV_BITS", bits or "128")
    return name


def test_value_tests(shared, target):
    tests = [
        test for test in read_list(shared / "value-tests/test.lst", everything=True) if test.path.suffix == ".tflite"
    ]
    verdicts = [test.run(target=target, threads=1) for test in tests[:: 1 if LONG else 12]]
    assert [f"{verdict.name}: {verdict.message}" for verdict in verdicts if not verdict.passed] == []


@pytest.mark.parametrize("name", MODELS if LONG else MODELS[:1])
def test_models_give_the_hosts_results(shared, target, name):
    host, model = (strop.load(shared / f"models/{name}.tflite", target=each, threads=1) for each in ("host", target))
    rng = np.random.default_rng(0)
    for _ in range(5 if "wakeword" in name else 1):
        inputs = [noise(rng, (1, *spec.shape[1:]), spec.dtype) for spec in host.inputs]
        for got, want in zip(model.run(*inputs), host.run(*inputs), strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.ptp(want) if want.dtype.kind == "f" else 0)


@pytest.mark.parametrize("target", [*EMULATED, "rvv 512"], indirect=True)
def test_every_candidate(target, monkeypatch):
    """Each target takes another share of the cases."""
    monkeypatch.setitem(ALL_TARGETS, target, find_target(target))
    turn = EMULATED.index(target)
    for seed, case in list(enumerate(CASES))[slice(None) if LONG else slice(turn % 5, None, 5)]:
        sweep(draw(*case, seed), target, lambda i, seed=seed: [MODES[(seed + i) % len(MODES)]], monkeypatch)


@pytest.mark.parametrize("target", EMULATED)
def test_nan_fails_every_comparison_with_a_number(target):
    x = np.resize(np.array([np.nan, -1, 0, 2], np.float32), 32)
    tests = [lambda x: x < 0.0, lambda x: x <= 1.0, lambda x: x > 0.0, lambda x: x >= 1.0]
    graph = strop.trace(lambda x: [p.maximum(x, 0.0), p.minimum(x, 1.0), *[test(x) for test in tests]], x)
    wanted = [np.maximum(x, 0), np.minimum(x, 1), *[test(x) for test in tests]]
    np.testing.assert_array_equal(strop.load(graph, target=target).run(x), wanted)


def everything(x, doubles, halves, small):
    """The operations that LLVM would rather leave to a library, and a table look-up."""
    functions = [getattr(p, name) for name in ("exp", "log", "sin", "tanh", "erf", "asin")]
    functions += [p.sqrt, p.floor, p.round_even, p.trunc, lambda y: p.rem(y, 0.3), lambda y: p.mul_add(y, y, y)]
    floats = [sum(function(each) for function in functions) for each in (x, doubles)]
    return [*floats, p.cast(halves * halves, "int64"), p.take(p.constant(np.arange(256, dtype=np.uint8)[::-1]), small)]


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_a_target_uses_its_own_instructions_and_no_library(target, tmp_path):
    graph = strop.trace(everything, *[strop.TensorType(dtype, (256,)) for dtype in ("f4", "f8", "f2", "u1")])
    graphs = [graph, *[inner_loops.layer(inner_loops.LAYERS["1x1"], dtype) for dtype in inner_loops.TYPES]]
    text, (used, lacking) = "".join(inner_loops.assembly(each, target) for each in graphs), INSTRUCTIONS[target]
    assert [name for name in used.split() if name not in text] == []
    assert not re.search(lacking, text)
    if target.startswith("wasm"):  # its linker refuses an undefined symbol
        strop.compile(graph, tmp_path / "m.wasm", target=target)
    else:  # a library for a 32-bit CPU has the arithmetic helpers linked in
        code = strop.compile(
            graph, tmp_path / ("m.so" if find_target(target).needs_helpers else "m.o"), target=target
        ).code
        assert subprocess.check_output(["llvm-nm-19", "-u", code]) == b""


def test_inner_loops_are_as_documented_and_hold_no_spills():
    table = inner_loops.table()
    assert table in (Path(__file__).parents[1] / "docs/targets.md").read_text()
    assert {row.split("|")[-2].strip() for row in table.splitlines()[2:]} == {"0", "-"}


def test_arms_simulated_cycles_are_as_documented():
    assert arm_cycles.table() in (Path(__file__).parents[1] / "docs/targets.md").read_text()


@pytest.mark.parametrize(("core", "least"), [("m4", 1.4), ("m55", 1.2)])
def test_microcontrollers_need_fewer_instructions_than_cmsis_nn_and_no_more_ram(core, least):
    ratios = []
    for name, peer in instructions.TINY.items():
        counts, ram = instructions.executed(name, instructions.CORES[core], "micro")
        ratios.append(peer[core] / counts.total())
        assert ram <= peer["ram"], name
    assert geometric_mean(ratios) >= least


def test_mobilenets_instructions_with_dot_products():
    assert instructions.executed("mobilenet_v2_224_int8", "neondot")[0].total() <= 42e6
