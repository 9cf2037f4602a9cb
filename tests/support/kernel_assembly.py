"""Read a leaky-ReLU or reduce-max microkernel's parameters back from the assembly of its main loop."""

import re

from inner_loops import innermost_loops

from strop.tools.microkernels import Microkernel

# For each target: the elements in a register, then the instructions that multiply and that take a maximum.
X86 = r"v?mul{0}s\b.*%{1}mm", r"v?max{0}s\b.*%{1}mm"
INSTRUCTIONS = {
    "scalar": (1, r"mulss|fmul\ts", r"maxss|fcmp\t(s\d+), (?!\1)"),
    **{name: (4, *[each.format("p", "x") for each in X86]) for name in ("sse", "sse2", "sse41")},
    "avx": (8, *[each.format("p", "y") for each in X86]),
    "avx512f": (16, *[each.format("p", "z") for each in X86]),
    "neon": (4, r"fmul\tv\d+\.4s", r"fmax\tv\d+\.4s"),
    "wasm": (1, r"f32\.mul", r"f32\.max"),
    "wasmsimd": (4, r"f32x4\.mul", r"f32x4\.p?max"),
}
STRATEGIES = {
    ("vlrelu", "bitselect"): {"v128.bitselect", "i32x4.lt_s"},
    ("vlrelu", "minmax"): {"i32x4.min_s", "i32x4.max_s"},
    ("rmax", "minmax"): {"f32x4.max"},
    ("rmax", "pminmax"): {"f32x4.pmax"},
}


def carried_registers(loop):
    """The vector registers that one turn hands to the next: read before they are written."""
    read, written = set(), set()
    for line in loop:
        names = ["".join(each) for each in re.findall(r"%[xyz]mm(\d+)|\b[vqs](\d+)\b", line.split("#  ")[0])]
        if "%" in line:
            count = len(names) if re.search(r"mm\d+( \{.*)?(\s+#.*)?$", line) and "comis" not in line else 0
            overwrites = re.match(r"v(?!.*\{%k\d\}$)|mov|xorps", line)
            results, sources = names[count - 1 : count], names[: -1 if count and overwrites else None]
        else:
            count = 2 if line.startswith("ldp") else 0 if line.startswith("fcmp") else 1
            results, sources = names[:count], names[count:]
        read |= set(sources) - written
        written |= set(results)
    return read & written


def carried_locals(text):
    """The WebAssembly locals that hold a maximum from one turn to the next."""
    body = re.search(r"\tloop\b.*?\tend_loop", text, re.DOTALL)[0]
    kept = set(re.findall(r"max\s+local\.(?:set|tee)\s+(\d+)", body))
    return {local for local in kept if re.search(rf"local\.(\w+)\s+{local}\n", body)[1] == "get"}


def assert_parameters_are_real(name):
    pattern = r"xnn_f32_(\w+)_ukernel__([^_]+)(?:_([a-z]+))?_[xu](\d+)v?(?:_acc(\d))?"
    family, target, strategy, unroll, accumulators = re.fullmatch(pattern, name).groups()
    text = Microkernel(name).assembly
    loop = innermost_loops(text)[0]
    if target == "rvv":
        assert [line.split()[0] for line in loop if line.startswith("vl")] == [f"vl{unroll}re32.v"], name
        return
    lanes, multiply, maximum = INSTRUCTIONS[target]
    count = sum(bool(re.match(multiply if family == "vlrelu" else maximum, line)) for line in loop)
    assert count * lanes == int(unroll), (name, loop)
    if family == "rmax":
        carried = carried_locals(text) if target.startswith("wasm") else carried_registers(loop)
        watches = any("unordp" in line for line in loop)  # for NaN, in a register of its own
        assert len(carried) == int(accumulators or 1) + watches, (name, loop)
    if strategy:
        telling = {line.split()[0] for line in loop} & set().union(*STRATEGIES.values())
        assert telling == STRATEGIES[family, strategy], name
