"""Every benchmark script still runs. Nothing here judges a time."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import catalog


def run(script, *arguments):
    path = Path(catalog.__file__).parents[1] / f"{script}.py"
    return subprocess.check_output([sys.executable, path, *arguments], text=True)


def test_the_catalog_is_half_quantised():
    assert sorted(model.quantized for model in catalog.benchmarks()) == [False] * 14 + [True] * 14


def test_speed(tmp_path):
    table = run("speed", "tiny_ad", "silero", "--seconds", "0", "--rounds", "1", "--output", tmp_path)
    results = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert [list(result["seconds"]) for result in results] == [
        ["strop", "litert", "openvino"],
        ["strop", "onnxruntime"],
    ] * 2
    assert all(result["agrees"] for result in results) and "| tiny_ad_int8 |" in table
    assert "silero_vad" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()


def test_replay_tells_two_commits_apart(tmp_path):
    assert run("replay", "HEAD", "HEAD", "--models", "tiny_ad", "--output", tmp_path) == "tiny_ad_int8.ll: identical\n"
    with pytest.raises(subprocess.CalledProcessError) as caught:
        run("replay", "a9a4af8", "HEAD", "--models", "tiny_vww", "--target", "avx2", "--output", tmp_path)
    assert re.fullmatch(r"tiny_vww_int8.ll: -\d+ \w+, .*\+\d+ \w+\n", caught.value.output)


@pytest.mark.parametrize(
    "command",
    [
        "forms BlazeFace TOSA",
        "attention Swin token",
        "microkernels 4",
        "reduce_max sse_u4",
        "export_threads",
        "precision",
        "single_operators",
        "startup",
        "large_model",
        "overhead",
        "dynamic_shapes ppocr",
        "array_ops",
        "scaling",
        "server",
        "busy_cores tiny_vww",
        f"other_python {sys.executable} tiny_vww",
        "trees XGBoost",
    ],
)
def test_script(command):
    """Each table is whole: every row names its case, has a cell for each column, and figures that are finite."""
    tables = re.findall(r"(?m)^(\|.*)\n\| --- .*\n((?:\|.*\n)*)", run(*command.split(), "--quick"))
    assert tables
    for head, body in tables:
        rows = [row[2:-2].split(" | ") for row in body.splitlines()]
        assert rows and {len(row) for row in rows} == {head.count(" | ") + 1}, body
        assert re.search(r"[1-9]", "".join(cell for row in rows for cell in row[1:])), body
        for name, *cells in rows:
            assert name and re.search(r"\d", "".join(cells)) and not {"nan", "inf"} & set(" ".join(cells).split())
