"""Every operator of TOSA 1.0, on programs from tosa-tools' own test generator, against its reference model.

STROP_TOSA_CASES is how many programs to take for each operator and type (default 1), and STROP_TOSA_SEED their seed.
"""

import inspect
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from tosa_oracle import package_folder, run_generated, tool, validate

import strop
from strop.formats import tosa
from strop.formats.tosa.schema import OPERATORS_1_0, SCHEMA
from strop.operators.registry import DECOMPOSITIONS

CASES = int(os.environ.get("STROP_TOSA_CASES", "1"))
# The generator makes no programs for these; test_tosa_writer.py has transforms and variables.
OPERATORS = [op for op in OPERATORS_1_0.split() if not op.startswith(("variable", "custom", "fft", "rfft"))]
# For sums of floats it makes only programs with a thousand results or more.
SUMS = ["avg_pool2d", "conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d", "matmul"]
VARIANTS = {"cast": 6, "rescale": 12, "resize": 4}  # their types leave much to choose
EXTENSIONS = "bf16 controlflow doubleround dynamic fft fp8e4m3 fp8e5m2 int16 int4 variable"
INERT = {
    "sums are as wide as the widest choice, and meet the tighter bound": "acc_type local_bound",
    "the multiplier's type says the same": "scale32",
    "only a tensor with a scale_type has them, and that is refused": "scale_data block_shape scale_offset scale_size",
    "for people and tools": "location software_version min_reader_version",
}


class Case(NamedTuple):
    name: str
    folder: Path
    program: bytes
    inputs: list
    outputs: list


def generate(folder, operators, sizes):
    choice = {op: {"permutes": ["type"], "maximum": CASES * VARIANTS.get(op, 1), "groups": []} for op in operators}
    config = folder / "selection.json"
    config.write_text(json.dumps({op: {"selection": {"default": each}} for op, each in choice.items()}))
    options = f"""
        --tosa-version 1.0 --profile all --no-special-tests --fp-values-range=-4,4 --tensor-dim-range {sizes}
        --conv-kernel 3,2 2,1,2
        --max-conv-padding 1 --max-pooling-padding 1 --max-resize-output-dim 40 --filter ({"|".join(operators)})$
        --seed {os.environ.get("STROP_TOSA_SEED", "1")} --extension
    """
    extensions = [f"tosa-ext-{name}" for name in EXTENSIONS.split()]
    tool("tosa_verif_build_tests", "-o", folder, "--test-selection-config", config, *options.split(), *extensions)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    generate(folder, [op for op in OPERATORS if op not in SUMS], "1,9")
    generate(folder, SUMS, "12,20")
    found = []
    for test in sorted(folder.glob("*/*/")):
        program, files = (test / "test.tosa").read_bytes(), json.loads((test / "desc.json").read_text())["ifm_file"]
        specs = zip(tosa.read(program).inputs, files, strict=True)
        inputs = [np.load(test / file).view(x.dtype).reshape(x.shape) for x, file in specs]
        found.append(Case(test.name, test, program, inputs, run_generated(test)))
    valid = [case for case in found if case.outputs]  # random data may overflow, which TOSA leaves undefined
    assert len(valid) > 0.95 * len(found)
    return valid


def cases_of(cases, op):
    chosen = [case for case in cases if re.match(rf"{op}_(\d|binary|const)", case.name)]
    assert chosen
    return chosen


def assert_agrees(case, results):
    for result, expected in zip(results, case.outputs, strict=True):
        expected = np.frombuffer(expected, result.dtype).reshape(result.shape)
        if result.dtype.kind in "iub":
            np.testing.assert_array_equal(result, expected, case.name)
            continue
        ours, theirs = result.astype(np.float64), expected.astype(np.float64)
        # With a float16 accumulator the reference rounds after every term; strop sums in float32.
        # That can move a float8 result to its neighbour, so one step is always allowed.
        step = float(ml_dtypes.finfo(result.dtype).eps)
        terms = 32 if case.name.startswith((*SUMS, "reduce_product", "resize", "pow")) else 2
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if terms > 2 else np.abs(theirs).clip(1)
        with np.errstate(invalid="ignore"):
            close = (np.abs(ours - theirs) <= np.maximum(min(terms * step, 0.04) * size, step * np.abs(theirs))) | (
                ours == theirs
            )
        assert (close | (np.isnan(ours) & np.isnan(theirs))).all(), (case.name, ours[~close][:4], theirs[~close][:4])


@pytest.mark.parametrize("device", ["reference", "native"])
@pytest.mark.parametrize("op", OPERATORS)
def test_operator(cases, op, device):
    for case in cases_of(cases, op):
        assert_agrees(case, strop.load(case.program, device=device).run(*case.inputs))


def test_written_flatbuffers_mean_the_same(cases):
    for case in cases:
        (case.folder / "written.tosa").write_bytes(tosa.write(tosa.read(case.program), text=False))
        assert run_generated(case.folder, "written.tosa") == case.outputs, case.name


def test_written_text_is_valid_and_what_llvm_prints_for_it_reads_back(cases):
    cases = [case for case in cases if not case.name.startswith("const_shape")]  # MLIR cannot return a shape
    separator = b"// -----\n"
    printed = validate(separator.join(tosa.write(tosa.read(case.program), text=True) for case in cases))
    for case, text in zip(cases, printed.split(separator), strict=True):
        assert_agrees(case, strop.load(tosa.read(text), device="reference").run(*case.inputs))


def test_every_field_of_the_schema_is_known():
    text = re.sub("//.*", "", (package_folder() / "bin" / "tosa.fbs").read_text())
    renamed = {"TosaGraph": "File", "TosaBasicBlock": "Block", "SerializationCompatibility": "Compatibility"}
    ours = {name.replace("_", "").lower(): name for name in SCHEMA.tables}
    for table, body in re.findall(r"table (\w+)\s*{([^}]*)}", text):
        name = ours.get(renamed.get(table, table).removeprefix("Tosa").removesuffix("Attribute").lower())
        refused = table.endswith("Attribute") and f"tosa.{name}" not in DECOMPOSITIONS
        if refused or table in ("OpLocation", "SoftwareVersion"):
            continue
        fields = {field.removeprefix("is_").strip("_") for field in re.findall(r"(\w+)\s*:[^;]*;", body)}
        assert fields - {field.name for field in SCHEMA.tables[name]} <= set(" ".join(INERT.values()).split()), table


def test_every_attribute_is_read(cases):
    read = set()

    class Watched(dict):
        def __getitem__(self, key):
            read.add((self.op, key))
            return super().__getitem__(key)

        def get(self, key, default=None):
            if not inspect.currentframe().f_back.f_code.co_name.startswith("_check"):
                read.add((self.op, key))
            return super().get(key, default)

    for case in cases:
        graph = tosa.read(case.program)
        for node in graph.nodes:
            node.attrs = Watched(node.attrs)
            node.attrs.op = node.op.removeprefix("tosa.")
        strop.load(graph, device="reference").run(*case.inputs)
    unread = {(op, field.name) for op in OPERATORS for field in SCHEMA.tables[op]} - read
    assert {name for _, name in unread} <= set(" ".join(INERT.values()).split())
