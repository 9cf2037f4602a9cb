"""Running the `strop` command in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

from strop.cli import main

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
INT8, FLOAT, SEVEN = DIGITS / "digits_int8.tflite", DIGITS / "digits_float32.tflite", DIGITS / "seven.png"
HOSTILE = '</script><img src=x onerror="document.title=1">[red]\x1b[2J$x'


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def strop(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err, pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return Outcome(end.value.code, out.getvalue(), err.getvalue())
