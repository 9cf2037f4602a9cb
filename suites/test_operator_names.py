import json
import keyword

from strop import ops
from strop.ops.meaning import OPERATORS


def test_every_shl_operator_is_in_the_library(shared):
    names = json.loads((shared / "operators.json").read_text())
    assert len(names) == 172 and set(names) <= set(OPERATORS)
    assert all(callable(getattr(ops, name + "_" * keyword.iskeyword(name))) for name in names)
