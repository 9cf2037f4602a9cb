"""What the last release stored still opens, and the examples in its manual still run."""

import ast
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import strop as command
from decoder_folders import write_decoder
from numpy.testing import assert_allclose
from test_docs import GIVEN, ROOT, blocks, commands, folder  # noqa: F401

RELEASE = "a9a4af8"


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def pages_with(pattern):
    found = git("grep", "-lE", pattern, RELEASE, "--", "README.md", "docs").decode()
    return [line.partition(":")[2] for line in found.split()]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's pages and examples."""
    path = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", path], input=git("archive", RELEASE, "*.md", "examples"), check=True)
    return path


def test_stored_files(shared):
    done = subprocess.run([sys.executable, shared / "released/check.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "failing: none" in done.stdout, done.stdout + done.stderr


PICKLING = """
import pickle, sys, numpy as np, strop
from strop import ops

def total(x):
    return ops.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), np.int32(0), x)[1]

functions = [lambda x: ops.softmax(ops.reshape(x, (x.shape[0] * 2, 2))[1:]), total]
functions += [lambda x: ops.dequantize(ops.quantize(x, strop.Quantization(0.1)))]
x = np.linspace(-1, 1, 12, dtype="f4").reshape(3, 4)
models = [strop.load(strop.trace(function, (("n", 4), "f4"))) for function in functions]
sys.stdout.buffer.write(pickle.dumps([(model, x, model.run(x)[0]) for model in models]))
"""


def unpickled_from(commit, program, tmp_path):
    subprocess.run(["tar", "-xC", tmp_path], input=git("archive", commit, "src"), check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src"), "STROP_CACHE_DIR": str(tmp_path / "cache")}
    return pickle.loads(subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=tmp_path))


@pytest.mark.parametrize("commit", ["a9a4af8", "c0a2803"])
def test_pickled_graphs(commit, tmp_path):
    for model, x, expected in unpickled_from(commit, PICKLING, tmp_path):
        assert_allclose(pickle.loads(pickle.dumps(model)).run(x)[0], expected, atol=1e-6)


def test_a_pickled_decoder(tmp_path):
    program = "import pickle, sys, strop; decoder = strop.Decoder('.')\n"
    program += "pickled, answer = pickle.dumps(decoder), decoder.generate('Hi'); list(answer)\n"
    program += "sys.stdout.buffer.write(pickle.dumps((pickled, answer.tokens)))"
    pickled, expected = unpickled_from("c0a2803", program, write_decoder(tmp_path))
    answer = pickle.loads(pickle.dumps(pickle.loads(pickled))).generate("Hi")
    assert answer.text and answer.tokens == expected


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", pages_with("^```python"))
def test_python_examples(page, release):
    Path("page.py").write_text("\n".join([GIVEN, *blocks(release / page, "python")]))
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in pages_with("^([A-Z_]+=[^ ]+ )?strop ") if page != "README.md"])
def test_commands(page, release):
    for line in commands(release / page):
        outcome = command(*shlex.split(line, comments=True))
        assert outcome.status == 0, f"{line}: {outcome.err}"


def test_example_scripts_find_their_imports(release):
    nodes = [node for path in release.glob("examples/**/*.py") for node in ast.parse(path.read_text()).body]
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.ImportFrom) and "strop" in node.module]
    assert imports
    exec("\n".join(imports), {})
