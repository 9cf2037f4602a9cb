"""Exported code in other people's toolchains: C, Node.js and microcontrollers."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from commands import DIGITS, FLOAT, INT8
from commands import strop as command
from tflite_micro import runtime as micro

import strop

MICROCONTROLLERS = [("thumbv7em-none-eabi", "cortex-m4"), ("riscv32-none-elf", "sifive-e31")]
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
    flags = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I."]
    compiler = [sys.executable, "-m", "ziglang", "cc"]
    shell(tmp_path, *compiler, *flags, DIGITS.parent / "c/classify.c", "small.o", "libexact.a", "-o", "classify")
    assert [line.split()[:2] for line in shell(tmp_path, "./classify").splitlines()] == [
        ["float32:", "7"],
        ["int8:", "7"],
    ]


@pytest.mark.parametrize("target", ["wasm", "wasmsimd"])
def test_the_node_example(tmp_path, target):
    assert command("compile", INT8, "--target", target, "-o", tmp_path / "digits.wasm").status == 0
    shutil.copy(DIGITS.parent / "node/classify.mjs", tmp_path)
    assert shell(tmp_path, "node", "classify.mjs", DIGITS / "seven.pgm").startswith("7 ")


@pytest.mark.parametrize(("triple", "cpu"), MICROCONTROLLERS)
def test_a_microcontroller_gives_tflite_micro_s_bytes(shared, tmp_path, triple, cpu):
    path = shared / "models/tiny_vww_int8.tflite"
    export = strop.compile(path, tmp_path / "vww.o", triple=triple, cpu=cpu, rounding="micro")
    assert export.contract.arena_bytes <= 64 << 10
    undefined = shell(tmp_path, "nm", "-uj", export.code).split()
    assert [name for name in undefined if not HELPER.fullmatch(name)] == []
    model, oracle = strop.load(path, target=f"{triple}:{cpu}", rounding="micro"), micro.Interpreter.from_file(str(path))
    for x in np.random.default_rng(0).integers(-128, 128, (3, 1, 96, 96, 3), np.int8):
        oracle.set_input(x, 0)
        oracle.invoke()
        assert model.run(x)[0].tolist() == oracle.get_output(0).tolist()
