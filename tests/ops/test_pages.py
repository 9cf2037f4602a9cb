"""The list of operators is current."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_list_of_operators_is_current():
    page = runpy.run_path(str(DOCS / "generate_operators.py"))["page"]()
    assert page.splitlines() == (DOCS / "operators.md").read_text().splitlines(), "run docs/generate_operators.py"
    assert re.search(r"`onnx.ImageDecoder` .* may use Python", page)
