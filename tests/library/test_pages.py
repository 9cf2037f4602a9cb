"""The list of operators is current, and the examples in docs/graphs.md run."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_list_of_operators_is_current():
    page = runpy.run_path(str(DOCS / "generate_operators.py"))["page"]()
    assert page.splitlines() == (DOCS / "operators.md").read_text().splitlines(), "run docs/generate_operators.py"
    assert re.search(r"`onnx.ImageDecoder` .* may use Python", page)


def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "graphs.md").read_text(), re.DOTALL)
    assert any("assert" in example for example in examples)
    exec("\n".join(examples), {})
