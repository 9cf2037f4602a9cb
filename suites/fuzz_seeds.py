"""The sound files that the fuzzer starts from, all made by the tests' own builders."""

import contextlib
import io
from pathlib import Path

import pytest
import random_layers  # noqa: F401
import random_recurrent  # noqa: F401
from random_models import LAYERS, draw
from tosa_programs import PROGRAMS

import strop
from strop import formats
from strop.formats import tflite, tosa

LARGEST = 50_000  # bytes
FORMAT_TESTS = Path(__file__).parents[1] / "tests" / "formats"


def gather(node_tests):
    """Files by kind. `node_tests` adds ONNX's, which take some seconds to generate."""
    files = [*_of_tests(), *(_of_node_tests() if node_tests else ())]
    files += [draw(seed, name).data() for seed, name in enumerate(LAYERS)]
    graphs = [strop.trace(function, *inputs) for function, inputs in PROGRAMS.values()]
    for graph in graphs:
        for write in (tflite.write, lambda g: tosa.write(g, text=True), lambda g: tosa.write(g, text=False)):
            with contextlib.suppress(strop.ModelError):
                files.append(write(graph))
    kinds = {kind: [] for kind in ("tflite", "circle", "onnx", "tosa", "mlir")}
    for data in sorted({data for data in files if len(data) <= LARGEST}):
        with contextlib.suppress(strop.ModelError):
            graph, kind = formats.read(data), _kind(data)
            kinds[kind].append(data)
            if kind == "tflite":
                kinds["circle"].append(tflite.write(graph, circle=True))
    return kinds


def _kind(data):
    identified = {b"TFL3": "tflite", b"CIR0": "circle", b"TOSA": "tosa"}.get(data[4:8])
    return identified or ("onnx" if formats.detect(data) == "onnx" else "mlir")


def _of_tests():
    """The first file that each test of the formats reads. The test ends there."""
    files = []

    def keep(data, *_):
        files.append(bytes(data))
        pytest.skip()

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setattr(formats, "read", keep)
        pytest.main([str(FORMAT_TESTS), "-p", "no:cacheprovider", "-p", "no:faulthandler", "--tb=no"])
    return files


def _of_node_tests():
    from onnx_cases import cases

    return [case.model.SerializeToString() for name, case in cases().items() if "expanded" not in name]
