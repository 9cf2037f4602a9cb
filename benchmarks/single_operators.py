"""Single operators against their format's own runtime on one thread, slowest first.

The common ones run from tiny to large (`sized/`), and all that do real work at shapes from real models (`real/`).
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from support import model_operators, operator_cases
from support.measure import arguments, markdown, selected

from strop.tools.bench import FASTEST, bench, mean_ratios
from strop.tools.text import duration

RUNTIMES = {".tflite": "litert", ".onnx": "onnxruntime"}
CASES = {f"sized/{name}": case for name, case in operator_cases.CASES.items()}
CASES |= {f"real/{name}": case for name, case in model_operators.CASES.items()}

if __name__ == "__main__":
    args = arguments(__doc__)
    cases = list(selected(args, CASES).items())[:: 7 if args.quick else 1]
    seconds, rounds = (0, 1) if args.quick else (0.06, 3)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, make in cases:
            path, (model, inputs) = Path(folder, Path(name).name), make()
            path.write_bytes(model)
            results[name] = bench(path, inputs, [RUNTIMES[path.suffix]], seconds, rounds, threads=1)
    rows = [
        [name, *map(duration, result.seconds.values()), f"{result.ratios[FASTEST]:.2f}x"]
        for name, result in sorted(results.items(), key=lambda item: item[1].ratios[FASTEST])
    ]
    print(markdown(["Case", "strop", "Peer", "Speed-up"], rows))
    print(f"\nGeometric mean of {len(rows)} cases: {mean_ratios(results.values())[FASTEST]:.2f}x")
    slower = [name for name, result in results.items() if result.ratios[FASTEST] < 1]
    print(f"Slower than their runtime: {len(slower)}" + "".join(f"\n  {name}" for name in slower))
    sys.exit("\n".join(f"{name}: {result.check}" for name, result in results.items() if not result.agrees) or 0)
