"""Count the instructions for each multiply-accumulate in the inner loops of the emulated targets.

    python benchmarks/inner_loops.py

prints the table in docs/targets.md. Nothing is run or timed: the counts come from the assembly.
"""

import re
from typing import NamedTuple

import numpy as np

import strop
from strop.codegen.generate import generate
from strop.operators import primitives as p
from strop.operators.numbers.quantized import centered, requantize_float
from strop.passes.decompose import decompose
from strop.simd import llvm
from strop.simd.targets import find_target

EMULATED = ("neon32", "neon", "neondot", "neoni8mm", "rvv", "wasm", "wasmsimd", "wasmrelaxed")
# Instructions that make one product for a sum, and how many lanes each has. WebAssembly multiplies and adds apart.
PRODUCTS = {
    r"fmla|vmla\.f32|vadd\.f32|vmlal\.s16|smlal2?|v[fw]?ma(cc|dd)\.v.|f32x4\.(add|relaxed_madd)": 4,
    r"sdot|i32x4\.relaxed_dot\w+": 16,
    "smmla": 32,
    r"sadalp|vpadal\.s16": 16,
    r"i32x4\.dot_i16x8_s": 8,
    r"f32\.add|i32\.mul": 1,
}
# Taps, input channels, output channels and groups, on a 14x14 image.
LAYERS = {"1x1": (1, 96, 576, 1), "3x3": (3, 64, 64, 1), "depthwise 3x3": (3, 384, 384, 384)}
TYPES = ("float32", "int8")


class Loop(NamedTuple):
    lines: list[str]
    products: int
    spills: int


def layer(form, dtype, side=14):
    """A convolution with a bias, and a ReLU or a requantisation."""
    rng, (taps, depth, channels, groups) = np.random.default_rng(0), form
    weights = rng.integers(-127, 128, (channels, taps, taps, depth // groups)).astype(dtype)
    bias, geometry = rng.integers(-999, 999, channels, np.int32), {"groups": groups}

    def convolve(x):
        if dtype == "float32":
            return p.maximum(p.convolve(x, p.constant(weights / 97), **geometry) + np.float32(bias), 0.0)
        total = p.convolve(centered(x, -3), centered(p.constant(weights), 0), **geometry) + bias
        return requantize_float(total, 1e-3 * rng.random(channels), 3, np.dtype(dtype))

    return strop.trace(convolve, strop.TensorType(dtype, (1, side - 1 + taps, side - 1 + taps, depth)))


def assembly(graph, target):
    target = find_target(target)
    return llvm.compile_assembly(str(generate(decompose(graph).graph, target).module), target)


def innermost_loops(text):
    """The instructions of each loop that has no other inside it. LLVM's comments say which blocks are in which."""
    if "end_loop" in text:
        bodies = [part.partition("\tend_loop")[0] for part in text.split("\n\tloop")[1:] if "\tend_loop" in part]
    else:
        blocks = re.split(r"^(?=\.LBB|\S+ %bb\.)", text, flags=re.MULTILINE)
        heads = {block[2 : block.index(":")]: block for block in blocks if "Inner Loop Header" in block}
        bodies = [
            head + "".join(block for block in blocks if f"Header={name} " in block) for name, head in heads.items()
        ]
    return [re.findall(r"^\t(?!local\.)([a-z].*)", body, re.MULTILINE) for body in bodies]


def multiplying_loops(target, form, dtype, side=14):
    """Winograd's transforms and the copies around a layer are kernels of their own, and are left out."""
    functions = re.split(r"^(?=\w+:)", assembly(layer(form, dtype, side), target), flags=re.MULTILINE)
    loops = []
    for text in (text for text in functions if re.match(r"\w+_(gemm|conv|depthwise)", text)):
        for lines in innermost_loops(text):
            if "relaxed_dot" in text and any(line.startswith(("v128.xor", "v128.and")) for line in lines):
                continue  # for engines that do not take bytes as unsigned
            adds_pairs = any(line.startswith("sadalp") for line in lines)  # whose smlal are not sums yet
            names = [line.split()[0] for line in lines if not (adds_pairs and line.startswith("smlal"))]
            products = sum(n for name in names for pattern, n in PRODUCTS.items() if re.fullmatch(pattern, name))
            products *= 4 if re.match(r"\w+x4v", text) else 1  # registers in a group
            if products:
                loops.append(Loop(lines, products, sum(bool(re.search("Spill|Reload", line)) for line in lines)))
    return loops


def table():
    columns = [(name, dtype) for dtype in TYPES for name in LAYERS]
    rows = [["Target", *[f"{dtype} {name}" for name, dtype in columns], "Spills"], ["---"] * (len(columns) + 2)]
    for target in EMULATED:
        found = [multiplying_loops(target, LAYERS[name], dtype) for name, dtype in columns]
        largest = [max(loops, key=lambda loop: loop.products) for loops in found]
        spills = "-" if target.startswith("wasm") else str(sum(loop.spills for loops in found for loop in loops))
        rows.append([f"`{target}`", *[f"{len(loop.lines) / loop.products:.2f}" for loop in largest], spills])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
