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
from strop.operators.quantized import centered, requantize_float
from strop.passes.decompose import decompose
from strop.simd import llvm
from strop.simd.targets import find_target

# For float32 and for int8: the instruction that multiplies, and how many products it makes.
MULTIPLIES = {
    "neon": (("fmla", 4), ("smlal2?", 4)),
    "neondot": (("fmla", 4), ("sdot|smlal2?", 0)),
    "rvv": ((r"vfma(cc|dd)\.v.", 4), (r"vw?ma(cc|dd)\.v.", 4)),
    "wasm": ((r"f32\.mul", 1), (r"i32\.mul", 1)),
    "wasmsimd": ((r"f32x4\.mul", 4), (r"i32x4\.dot_i16x8_s", 8)),
}
# Taps, input channels, output channels and groups, on a 14x14 image.
LAYERS = {"1x1": (1, 96, 576, 1), "3x3": (3, 64, 64, 1), "depthwise 3x3": (3, 384, 384, 384)}
TYPES = ("float32", "int8")


class Loop(NamedTuple):
    instructions: int
    products: int
    spills: int


def layer(name, dtype):
    """A convolution with a bias, and a ReLU or a requantisation."""
    rng, (taps, depth, channels, groups) = np.random.default_rng(0), LAYERS[name]
    weights = rng.integers(-127, 128, (channels, taps, taps, depth // groups)).astype(dtype)
    bias, geometry = rng.integers(-999, 999, channels, np.int32), {"groups": groups}

    def convolve(x):
        if dtype == "float32":
            return p.maximum(p.convolve(x, p.constant(weights / 97), **geometry) + np.float32(bias), 0.0)
        total = p.convolve(centered(x, -3), centered(p.constant(weights), 0), **geometry) + bias
        return requantize_float(total, 1e-3 * rng.random(channels), 3, np.dtype(dtype))

    return strop.trace(convolve, strop.TensorType(dtype, (1, 13 + taps, 13 + taps, depth)))


def assembly(graph, target):
    target = find_target(target)
    return llvm.compile_assembly(str(generate(decompose(graph).graph, target).module), target)


def innermost_loops(text):
    """The lines of each loop that has no other inside it."""
    if "end_loop" in text:
        bodies = re.findall(r"\n\tloop\b((?:(?!\n\tloop\b).)*?)\n\tend_loop", text, re.DOTALL)
    else:
        starts = re.finditer(r"^(\.LBB\w+):(?:[^\n]*\n +)*[^\n]*Inner Loop Header", text, re.MULTILINE)
        bodies = [body[0] for start in starts if (body := re.match(rf".*{start[1]}\b", text[start.end() :], re.DOTALL))]
    return [re.findall(r"^\t(?!local\.)([a-z].*)", body, re.MULTILINE) for body in bodies]


def multiplying_loops(target, name, dtype):
    pattern, products = MULTIPLIES[target][TYPES.index(dtype)]
    loops = []
    for lines in innermost_loops(assembly(layer(name, dtype), target)):
        found = [line for line in lines if re.match(rf"({pattern})\b", line)]
        count = sum(products or (16 if line.startswith("sdot") else 4) for line in found)
        loops += [Loop(len(lines), count, sum(bool(re.search("Spill|Reload", line)) for line in lines))] * bool(found)
    return loops


def table():
    columns = [(name, dtype) for dtype in TYPES for name in LAYERS]
    rows = [["Target", *[f"{dtype} {name}" for name, dtype in columns], "Spills"], ["---"] * (len(columns) + 2)]
    for target in MULTIPLIES:
        found = [multiplying_loops(target, *column) for column in columns]
        largest = [max(loops, key=lambda loop: loop.products) for loops in found]
        spills = "-" if target.startswith("wasm") else str(sum(loop.spills for loops in found for loop in loops))
        rows.append([f"`{target}`", *[f"{loop.instructions / loop.products:.2f}" for loop in largest], spills])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
