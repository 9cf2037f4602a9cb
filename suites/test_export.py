"""Exported code in other people's toolchains: C, other systems and microcontrollers."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from commands import DIGITS, FLOAT, INT8
from commands import strop as command
from support.catalog import big_model
from tflite_micro import runtime as micro

import strop
from strop.devices.emulated import EmulatedDevice
from strop.devices.protocol import State
from strop.ir.facts import Facts
from strop.passes.decompose import decompose
from strop.simd.targets import find_target

EXAMPLES = DIGITS.parent
CC = [sys.executable, "-m", "ziglang", "cc", "-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."]
MICROCONTROLLERS = [
    ("thumbv7em-none-eabi", "cortex-m4"),
    ("thumbv8.1m.main-none-eabi", "cortex-m55"),
    ("riscv32-none-elf", "sifive-e31"),
]
HELPER = re.compile(r"__aeabi_([fd]\w+|u?[il](2[fd]|div\w*|mul|ls[lr]|asr))|__[a-z]+[sd][fi]\d?")


def shell(folder, *words):
    return subprocess.run(
        list(map(str, words)),
        cwd=folder,
        check=True,
        capture_output=True,
        text=True,
        input=(DIGITS / "seven.pgm").read_text(),
    ).stdout


def test_the_c_example(tmp_path):
    for model, name in ((INT8, "small.o"), (FLOAT, "libexact.a")):
        assert command("compile", model, "-o", tmp_path / name).status == 0
    shell(tmp_path, *CC, EXAMPLES / "c/classify.c", "small.o", "libexact.a", "-o", "classify")
    assert [line.split()[:2] for line in shell(tmp_path, "./classify").splitlines()] == [
        ["float32:", "7"],
        ["int8:", "7"],
    ]


def test_one_encoder_serves_every_length_on_threads(tmp_path):
    names, path = ("input_ids", "attention_mask", "token_type_ids"), big_model("minilm_f32")
    shapes = [f"--shape={name}=1,tokens" for name in names]
    assert command("compile", path, *shapes, "--threads", 2, "-o", tmp_path / "encoder.o").status == 0
    shell(tmp_path, *CC, "-pthread", EXAMPLES / "c/embed.c", EXAMPLES / "c/pool.c", "encoder.o", "-o", "embed")
    oracle = onnxruntime.InferenceSession(path)
    for length in (1, 7, 64, 301):
        ids = np.random.default_rng(length).integers(1000, 20000, (1, length))
        want = oracle.run(None, dict(zip(names, (ids, ids * 0 + 1, ids * 0))))[0][0].mean(0)
        got = np.array(shell(tmp_path, "./embed", *ids[0]).split(), np.float32)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.ptp(want))


@pytest.mark.parametrize(("name", "linked"), [("m.dll", "m.dll.lib"), ("m.lib", "m.lib")])
def test_a_windows_library_gives_the_hosts_bytes_under_wine(tmp_path, tmp_path_factory, name, linked):
    strop.compile(INT8, tmp_path / name, target="sse41")
    x = np.random.default_rng(0).integers(-128, 128, (1, 16, 16, 1), np.int8)
    given, wanted = (", ".join(map(str, each.ravel())) for each in (x, strop.load(INT8).run(x)[0]))
    (tmp_path / "main.c").write_text(f"""
        #include "m.h"
        static _Alignas(M_ALIGNMENT) char arena[M_ARENA_BYTES];
        static int8_t x[] = {{{given}}}, wanted[] = {{{wanted}}}, y[M_OUTPUT0_ELEMENTS];
        int _fltused;
        int start(void) {{
            int equal = m_run(arena, x, y);
            for (int i = 0; i < M_OUTPUT0_ELEMENTS; i++) equal += y[i] == wanted[i];
            return 100 + equal;
        }}
    """)
    shell(tmp_path, *CC, "-target", "x86_64-windows-gnu", "-O2", "-c", "main.c", "-o", "main.obj")
    shell(tmp_path, *CC[:3], "lld-link", "-entry:start", "-subsystem:console", "-nodefaultlib", "main.obj", linked)
    prefix = os.environ.get("WINEPREFIX") or tmp_path_factory.getbasetemp() / "wine"
    settings = {"WINEPREFIX": str(prefix), "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=", "WINEDEBUG": "-all"}
    assert subprocess.run(["wine", "main.exe"], cwd=tmp_path, env=os.environ | settings).returncode == 110


@pytest.mark.parametrize(
    ("target", "triple", "suffixes"),
    [
        ("neondot", "aarch64-linux-android24", ".a .so"),
        ("sse41", "x86_64-linux-android24", ".so"),
        (None, "armv7a-linux-androideabi24", ".so"),
        ("neondot", "arm64-apple-macos12.0", ".a .dylib"),
        ("avx2", "x86_64-apple-macos", ".dylib"),
        (None, "arm64-apple-ios15.0", ".a .dylib"),
        ("neon", "arm64-apple-ios15.0-simulator", ".dylib"),
        ("neon", "aarch64-pc-windows-msvc", ".lib .dll"),
    ],
)
def test_libraries_for_other_systems_need_nothing(tmp_path, target, triple, suffixes):
    for suffix in suffixes.split():
        code = strop.compile(INT8, tmp_path / f"libm{suffix}", target=target, triple=triple, threads=2).code
        text = shell(tmp_path, "llvm-objdump-19", "-dtp", code)
        assert "m_run_parallel" in text and not re.search(r"\b[xw]18\b", text)
        # zig gives a macOS library the system loader's own lazy binder.
        assert set(shell(tmp_path, "llvm-nm-19", "-uj", code).split()) <= {"m.o:", "dyld_stub_binder"}


@pytest.mark.parametrize(
    ("triple", "cpu", "floats"),
    [
        ("thumbv7em-none-eabi", "cortex-m4", False),
        ("thumbv7em-none-eabi", "cortex-m4+fp", True),
        ("thumbv7em-none-eabihf", "cortex-m4", True),
        ("thumbv8.1m.main-none-eabi", "cortex-m55+nomve+nofp", False),
    ],
)
def test_a_cortex_m_export_follows_its_float_abi(tmp_path, triple, cpu, floats):
    strop.compile(FLOAT, tmp_path / "m.o", triple=triple, cpu=cpu)
    assert bool(re.search(r"\tv\w+", shell(tmp_path, "llvm-objdump-19", "-d", "m.o"))) == floats
    (tmp_path / "main.c").write_text('#include "m.h"\nvoid _start(void) { m_run(0, 0, 0); }\n')
    machine = f"thumb-freestanding-{triple.rpartition('-')[2]}", "-mcpu=" + cpu.split("+")[0].replace("-", "_")
    shell(tmp_path, *CC, "-target", *machine, "-O2", "main.c", "m.o", "-o", "firmware")


def test_soft_float_code_runs_on_a_board_whose_unit_is_off():
    target, x = find_target("thumbv7em-none-eabi:cortex-m4"), np.linspace(0, 1, 256, dtype="f4").reshape(1, 16, 16, 1)
    host = strop.load(FLOAT)
    graph = decompose(host.graph, facts=Facts(host.graph.usual)).graph
    (got,) = EmulatedDevice(replace(target, qemu_board="mps3-an547")).compile(graph).run([x], {}, State())
    np.testing.assert_allclose(got, host.run(x)[0], atol=1e-5)


@pytest.mark.parametrize(("triple", "cpu"), MICROCONTROLLERS)
def test_a_microcontroller_gives_tflite_micro_s_bytes(shared, tmp_path, triple, cpu):
    path = shared / "models/tiny_vww_int8.tflite"
    export = strop.compile(path, tmp_path / "vww.o", triple=triple, cpu=cpu, rounding="micro")
    assert export.contract.arena_bytes <= 40 << 10
    undefined = shell(tmp_path, "nm", "-uj", export.code).split()
    assert [name for name in undefined if not HELPER.fullmatch(name)] == []
    model, oracle = strop.load(path, target=f"{triple}:{cpu}", rounding="micro"), micro.Interpreter.from_file(str(path))
    for x in np.random.default_rng(0).integers(-128, 128, (3, 1, 96, 96, 3), np.int8):
        oracle.set_input(x, 0)
        oracle.invoke()
        assert model.run(x)[0].tolist() == oracle.get_output(0).tolist()
