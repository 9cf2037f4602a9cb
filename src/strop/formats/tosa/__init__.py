"""TOSA, as MLIR text and as `.tosa` flatbuffers."""

from __future__ import annotations

from strop.formats.tosa import operators
from strop.formats.tosa.ranks import equalize_ranks
from strop.formats.tosa.schema import OPERATORS
from strop.formats.tosa.types import TosaType
from strop.ir import Graph
from strop.operators.tape import Rounding
from strop.storage.external import Folder


def read(data: bytes, folder: Folder | None = None) -> Graph:
    from strop.formats.tosa.binary_reader import read_binary
    from strop.formats.tosa.text_reader import read_text

    return read_binary(data) if data[4:8] == b"TOSA" else read_text(str(data, errors="surrogateescape"))


def write(graph: Graph, text: bool, rounding: Rounding = "reference") -> bytes:
    """The graph as a TOSA program. `rounding` says which integer results its quantised layers are to give."""
    from strop.formats.tosa.binary_writer import write_binary
    from strop.formats.tosa.text_writer import write_text
    from strop.formats.tosa.writing import translate

    graph = equalize_ranks(graph if _is_tosa(graph, text) else translate(graph, rounding))
    return write_text(graph).encode() if text else write_binary(graph)


def _is_tosa(graph: Graph, text: bool) -> bool:
    """Whether it can be written as it is. Only text has unsigned types."""
    names, nodes = {f"tosa.{name}" for name in OPERATORS}, list(graph.walk())
    if not all(node.op in names for node in nodes) or not all(isinstance(x.type, TosaType) for x in graph.outputs):
        return False
    return text or all(x.dtype.kind != "u" for x in (*graph.values(), *Graph([], [], nodes).values()))
