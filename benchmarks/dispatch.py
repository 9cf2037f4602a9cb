"""What the runtime adds to a call, on models with next to no work: in the working tree and at another commit.

It fails if a call at sizes seen before costs more than it did, or one at a new size does not cost less.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from support.commits import source_folder

ROUNDS = 6  # processes for each commit, in turn
REPEATS = 25
NOISE = 1.03
LAYERS = 24  # each with a cache, as in a decoder
Calls = Sequence[Sequence[Any]]


def load(text: str) -> Any:
    import onnx.parser

    import strop

    header = '<ir_version: 9, opset_import: ["": 20, "ai.onnx.ml": 3]> model '
    return strop.load(onnx.parser.parse_model(header + text).SerializeToString(), threads=1)


def ones(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)


def decoder() -> Any:
    pasts = ", ".join(f"float[batch, past, 2] past{i}" for i in range(LAYERS))
    presents = ", ".join(f"float[batch, total, 2] present{i}" for i in range(LAYERS))
    nodes = "\n".join(f"present{i} = Concat<axis = 1>(past{i}, x)" for i in range(LAYERS))
    return load(f"(float[batch, tokens, 2] x, {pasts}) => ({presents}) {{ {nodes} }}")


def seconds_each(model: Any, calls: Calls, new: bool = False, into: bool = False) -> float:
    """The least time of a call. With `new`, each repeat is in a copy of the model, which has seen only the first."""
    outs = [model.run(*inputs) for inputs in calls]
    times = []
    for _ in range(REPEATS):
        run: Callable[..., Any] = (model.copy() if new else model).run
        run(*calls[0], out=outs[0] if into else None)
        start = time.perf_counter()
        if into:
            for inputs, out in zip(calls[1:], outs[1:]):
                run(*inputs, out=out)
        else:
            for inputs in calls[1:]:
                run(*inputs)
        times.append((time.perf_counter() - start) / (len(calls) - 1))
    return min(times)


def measure() -> Iterator[tuple[str, float]]:
    add = load("(float[b, n] x, float[c, m] y) => (float[b, n] z) { z = Add(x, y) }")
    pairs = [[ones(2, size), ones(2, size)] for size in range(2, 102)]
    yield "The same sizes", seconds_each(add, pairs[:1] * 2000)
    yield "Two sizes in turn", seconds_each(add, pairs[:2] * 200)
    yield "A dict of inputs", seconds_each(add, [[dict(zip("xy", pairs[0]))]] * 200)
    yield "With out=", seconds_each(add, pairs[:1] * 200, into=True)
    yield "A new size", seconds_each(add, pairs, new=True)
    steps = [[ones(1, 1, 2), *[ones(1, past, 2)] * LAYERS] for past in range(1, 41)]
    yield f"Two sizes in turn, {LAYERS + 1} inputs", seconds_each(model := decoder(), steps[:2] * 40)
    yield f"A new size, {LAYERS + 1} inputs", seconds_each(model, steps, new=True)
    yield f"A new size, {LAYERS + 1} inputs, with out=", seconds_each(model, steps, new=True, into=True)
    found = load("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }")
    yield "A size from data", seconds_each(found, [[ones(8)]] * 200)
    yield "A new size, and one from data", seconds_each(found, [[ones(size)] for size in range(1, 61)], new=True)
    words = load("""(string[n] x) => (float[n] y) {
        code = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_floats = [1.0, 2.0]>(x)
        y = Neg(code) }""")
    texts = [[np.array(["a"] * size, object)] for size in range(1, 31)]
    yield "Strings", seconds_each(words, texts[:1] * 200)
    yield "A new size, of strings", seconds_each(words, texts, new=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return print(json.dumps(dict(measure())))
    from support.measure import markdown  # it needs this commit's strop

    with tempfile.TemporaryDirectory() as scratch:
        sources = [source_folder(args.old, scratch), source_folder(None, scratch)]
        rounds = [[measured(source, f"{scratch}/cache{i}") for i, source in enumerate(sources)] for _ in range(ROUNDS)]
    rows, worse = [], []
    for name in rounds[0][0]:
        old, new = (min(each[i][name] for each in rounds) for i in (0, 1))
        rows.append([name, f"{old * 1e6:.2f}", f"{new * 1e6:.2f}", f"{new / old:.2f}"])
        if new >= (old if name.startswith("A new size") else old * NOISE):
            worse.append(name)
    print(markdown(["A call (us)", args.old, "Now", "Ratio"], rows))
    print(f"\nFailed: {'; '.join(worse)}." if worse else "\nPassed.")
    sys.exit(bool(worse))


def measured(source: os.PathLike[str], cache: str) -> dict[str, float]:
    paths = {"PYTHONPATH": str(source), "STROP_CACHE_DIR": cache}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--measure"], env=os.environ | paths))


if __name__ == "__main__":
    main()
