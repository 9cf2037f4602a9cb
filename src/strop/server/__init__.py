"""`strop serve`: a model behind OpenAI's protocol."""

from importlib.util import find_spec

from strop.errors import StropError

for _package in ("starlette", "uvicorn"):
    if find_spec(_package) is None:
        raise StropError(f"serving needs {_package}: install strop's `serve` extra")
