"""The name under which the cache knows a model that was given as a graph."""

from __future__ import annotations

import hashlib

import numpy as np

from strop import homes
from strop.ir import Graph
from strop.operators.registry import DECOMPOSITIONS
from strop.runtime.plain_data import Encoder
from strop.storage import blobs


def graph_digest(graph: Graph) -> str | None:
    """A digest of all that the graph holds; or `None`, if its meaning also depends on a user's Python."""
    operators = {node.op for each in (graph, *graph.entries.values()) for node in each.walk()}
    homes.import_operators(operators)
    if not all(map(_is_built_in, operators)):
        return None
    encoder = Encoder(_array_digest)
    text = repr(encoder.encode(graph))
    return None if encoder.has_foreign else hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _is_built_in(op: str) -> bool:
    if ".custom." in op:  # a user may have given it another meaning, inside a function of strop's
        return False
    return op not in DECOMPOSITIONS or getattr(DECOMPOSITIONS[op], "__module__", "").startswith("strop.")


def _array_digest(array: np.ndarray) -> str:
    return blobs.digest_of(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
