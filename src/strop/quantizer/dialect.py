"""What the quantiser needs to know of an output format."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import numpy as np

from strop.ir import Graph, Node, Quantization, Value
from strop.quantizer.layers import Rounded
from strop.quantizer.network import Layer, Shapes, Step


class Dialect(Protocol):
    """Methods that are given `nodes` append to them. Grids are those of int8."""

    def prepare(self, graph: Graph) -> Graph:
        """A private copy of a float graph in the format's operators, with constants folded into its layers."""

    def describe(self, step: Step, shapes: Shapes) -> Step:
        """The step with its role."""

    def adds_in_pairs(self, step: Step) -> bool:
        """Whether the format's runtime may add an integer layer's products two at a time in 16 bits, and saturate."""

    def multiply(self, nodes: list[Node], x: Value, factors: np.ndarray | Value) -> Value: ...

    def quantize(self, nodes: list[Node], x: Value, grid: Quantization, is_end: bool = False) -> Value:
        """Bytes, which are int8 if they are an input or an output of the model."""

    def dequantize(self, nodes: list[Node], stored: Value) -> Value: ...

    def layer(self, nodes: list[Node], step: Step, x: Value, weights: Layer | Rounded, step_size: float) -> Value:
        """The step's first node with other weights. `step_size` is that of `x`, or 0 if it runs in float."""

    def finish(self, graph: Graph) -> Graph:
        """The graph as it is written."""

    def save(self, graph: Graph, original: Graph, path: Path) -> int:
        """Gives the number of bytes written."""
