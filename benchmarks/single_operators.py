"""Single operators of every family, tiny to large, against their format's own runtime on one thread. Slowest first."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from support.measure import arguments, markdown, selected
from support.operator_cases import CASES, SIZES

from strop.tools.bench import FASTEST, bench, mean_ratios
from strop.tools.text import duration

RUNTIMES = {".tflite": "litert", ".onnx": "onnxruntime"}

if __name__ == "__main__":
    args = arguments(__doc__)
    cases = list(selected(args, CASES).items())[:: len(SIZES) if args.quick else 1]
    seconds, rounds = (0, 1) if args.quick else (0.06, 3)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, make in cases:
            path = Path(folder, name)
            path.write_bytes(make())
            results[name] = bench(path, None, [RUNTIMES[path.suffix]], seconds, rounds, threads=1)
    rows = [
        [name, *map(duration, result.seconds.values()), f"{result.ratios[FASTEST]:.2f}x"]
        for name, result in sorted(results.items(), key=lambda item: item[1].ratios[FASTEST])
    ]
    print(markdown(["Case", "strop", "Peer", "Speed-up"], rows))
    print(f"\nGeometric mean of {len(rows)} cases: {mean_ratios(results.values())[FASTEST]:.2f}x")
    sys.exit("\n".join(f"{name}: {result.check}" for name, result in results.items() if not result.agrees) or 0)
