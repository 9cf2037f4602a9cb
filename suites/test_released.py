"""What the last release stored still opens, and the examples in its manual still run."""

import ast
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import strop as command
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
