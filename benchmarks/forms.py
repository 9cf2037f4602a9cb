"""One model in two forms, on one thread: under reference rounding, as TOSA, and exported as a shared library."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from support.catalog import SHARED, benchmarks
from support.measure import arguments, markdown, selected, timed

import strop
from strop.storage.memory import aligned_bytes
from strop.tools.peers import PEERS
from strop.tools.text import duration

Call = Callable[[], object]


def loaded(name: str, **options: str) -> tuple[Path, strop.Model, list[np.ndarray]]:
    (benchmark,) = benchmarks(name)
    model = strop.load(benchmark.path, threads=1, **options)
    return benchmark.path, model, benchmark.inputs(model.inputs)


def reference_rounding(name: str) -> tuple[Call, Call]:
    path, model, inputs = loaded(name, rounding="reference")
    np.testing.assert_array_equal(model.run(*inputs), PEERS["litert"].open(path, inputs, 1, "BUILTIN_REF")(*inputs))
    return partial(model.run, *inputs), partial(PEERS["litert"].open(path, inputs), *inputs)


def tosa() -> tuple[Call, Call]:
    _, model, inputs = loaded("tiny_resnet8_int8")
    return partial(strop.load(SHARED / "tosa/resnet8_i8.tosa", threads=1).run, *inputs), partial(model.run, *inputs)


def exported(name: str) -> tuple[Call, Call]:
    path, model, inputs = loaded(name)
    with tempfile.TemporaryDirectory() as folder:
        library = ctypes.CDLL(str(strop.compile(path, Path(folder, "model.so")).code))
    expected = model.run(*inputs)
    blocks = [aligned_bytes(model.arena_bytes), *inputs, *map(np.empty_like, expected)]
    call = partial(library.model_run, *[block.ctypes.data_as(ctypes.c_void_p) for block in blocks])
    assert call() == 0 and all(map(np.array_equal, blocks[1 + len(inputs) :], expected))
    return call, partial(model.run, *inputs)


CASES = {
    "int8 MobileNetV2 under reference rounding, and LiteRT's default": partial(reference_rounding, "v2_224_int8"),
    "uint8 MobileNetV2 under reference rounding, and LiteRT's default": partial(reference_rounding, "v2_224_uint8"),
    "ResNet-8 as TOSA, and as TFLite": tosa,
    "int8 MobileNetV2 exported, and in process": partial(exported, "v2_224_int8"),
    "BlazeFace exported, and in process": partial(exported, "blazeface"),
}

if __name__ == "__main__":
    args, rows = arguments(__doc__), []
    for name, make in selected(args, CASES).items():
        first, second = timed(args, dict(zip(("first", "second"), make())))
        rows.append([name, duration(first), duration(second), f"{first / second:.2f}"])
    print(markdown(["Case", "First", "Second", "Time of the first over the second"], rows))
