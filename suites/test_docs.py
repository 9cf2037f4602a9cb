"""Every Python example and `strop` command in the manual runs, in a folder that has the files which they name."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from commands import INT8
from commands import strop as command
from decoder_folders import write_decoder
from float_networks import images, network

import strop

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
NETWORK = """<ir_version: 9, opset_import: ["": 19]>
g (float[n, 3, h, w] {0}) => (float[n, 3, h, w] y) {{ y = Relu({0}) }}"""

# What the examples take for granted.
GIVEN = """
import types as _types
import numpy as np, onnx, strop
image, photo = np.zeros((1, 16, 16, 1), np.int8), np.zeros((1, 3, 8, 8), np.float32)
ids = mask = types = np.ones((1, 5), np.int64)
model_proto, inputs, function = onnx.load("model.onnx"), [photo], strop.ops.relu
def my_compiler(region):
    model = strop.load(region, devices=[])
    return _types.SimpleNamespace(run=lambda arrays: model.run(*arrays))
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in re.findall(r"^(?:\w+=\S+ )?strop (.*)", block, re.M)]


@pytest.fixture
def folder(tmp_path, monkeypatch, shared, big_model):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("minilm.onnx").symlink_to(big_model("minilm_f32"))
    for name in ("model", "detector", "keywords"):
        shutil.copy(INT8, f"{name}.tflite")
    for name, source in (("model", "image"), ("net", "x")):
        onnx.save(onnx.parser.parse_model(NETWORK.format(source)), f"{name}.onnx")
    strop.save(strop.load(INT8), "network.mlir")
    shutil.copy(shared / "tosa/broadcast_i32.old.mlir", "old.mlir")
    np.save("input.npy", np.zeros((1, 16, 16, 1), np.int8))
    network(Path("float.onnx"), "g (float[1, 3, 8, 8] x) => (float[1, 4, 6, 6] y) { y = Conv(x, w) }", w=[4, 3, 3, 3])
    shutil.copy("float.onnx", "net.pt2")  # test_quantize.py runs those commands on a real export
    Path("samples").mkdir()
    for i, sample in enumerate(images(20, size=8)):
        np.save(f"samples/{i}.npy", sample)
    Path("decoder").mkdir()
    write_decoder(Path("decoder"))
    subprocess.run(["espeak-ng", "-w", "talk.wav", "Hello."], check=True)
    Path("list.yaml").write_text("- name: xnn_f32_rmax_ukernel__scalar_u2_acc2\n")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, folder):
    Path("page.py").write_text("\n".join([GIVEN, *blocks(page, "python")]))
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, folder):
    for line in commands(page):
        outcome = command(*shlex.split(line, comments=True))
        assert outcome.status == 0, f"{line}: {outcome.err}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        there = page.parent / name if name else page
        assert there.exists() and (not anchor or anchor in anchors(there)), f"{name}#{anchor}"
