"""Cycles for each multiply-accumulate in MobileNetV2's matrix loops, as llvm-mca 19 simulates them on Arm's cores.

    python benchmarks/arm_cycles.py

prints the table in docs/targets.md. It needs Debian's llvm-19.
"""

from __future__ import annotations

import re
import subprocess

from inner_loops import multiplying_loops
from support.measure import markdown

# The side of the image, and the channels in and out, of the 1x1 layers that do most of the network's work.
# Those with a depth of 16 or 24 have no loop over it.
LAYERS = [(28, 32, 192), (56, 144, 24), (28, 192, 32), (14, 64, 384), (14, 384, 64), (14, 96, 576)]
LAYERS += [(14, 576, 96), (7, 160, 960), (7, 960, 160), (7, 960, 320), (7, 320, 1280)]
# For the kernel that XNNPACK picks for each core, by the same simulator.
XNNPACK = {
    ("cortex-a72", "neon"): {"float32": 0.251, "int8": 0.125},
    ("neoverse-n1", "neondot"): {"float32": 0.125, "int8": 0.031},
    ("neoverse-v1", "neondot"): {"float32": 0.072, "int8": 0.016},
    ("neoverse-v1", "neoni8mm"): {"int8": None},
}
TURNS = 200


def cycles(lines: list[str], core: str) -> float:
    """The cycles of one turn of a loop in its steady state."""

    def total(turns: int) -> int:
        command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={turns}", "-all-views=false"]
        text = subprocess.check_output([*command, "-summary-view"], input="\n".join(lines), text=True)
        return int(re.findall(r"Total Cycles:\s*(\d+)", text)[0])

    return (total(2 * TURNS) - total(TURNS)) / TURNS


def per_product(core: str, target: str, dtype: str) -> list[float]:
    """The cycles for each product, in the largest loop of each layer."""
    found = [multiplying_loops(target, (1, depth, channels, 1), dtype, side) for side, depth, channels in LAYERS]
    largest = [max(loops, key=lambda loop: loop.products) for loops in found]
    return [cycles(loop.lines, core) / loop.products for loop in largest]


def table() -> str:
    rows = []
    for (core, target), peers in XNNPACK.items():
        for dtype, peer in peers.items():
            each = per_product(core, target, dtype)
            rows.append([core, f"`{target}`", dtype, f"{min(each):.3f}", f"{max(each):.3f}", peer or ""])
    return markdown(["Core", "Target", "Type", "Best loop", "Worst loop", "XNNPACK"], rows)


if __name__ == "__main__":
    print(table())
