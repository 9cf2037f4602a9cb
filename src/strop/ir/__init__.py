"""The intermediate representation: graphs, types, quantisation and symbolic dimensions."""

from strop.ir.check import check_graph
from strop.ir.dims import Dim, Expr, NeedsFacts, Shape, symbol
from strop.ir.graph import Graph, Node, Value, Variable
from strop.ir.types import UNKNOWN, Quantization, TensorType

__all__ = [
    "UNKNOWN",
    "Dim",
    "Expr",
    "Graph",
    "NeedsFacts",
    "Node",
    "Quantization",
    "Shape",
    "TensorType",
    "Value",
    "Variable",
    "check_graph",
    "symbol",
]
