"""The graph that code would be generated from, run in NumPy. It tells a wrong rewrite from a wrong kernel."""

from __future__ import annotations

from dataclasses import dataclass

from strop.codegen.select.prepare import prepare
from strop.devices.protocol import Device
from strop.devices.reference import ReferenceProgram
from strop.ir import Graph
from strop.settings import Settings
from strop.simd.target import Target


@dataclass
class PreparedDevice(Device):
    target: Target
    settings: Settings

    def compile(self, graph: Graph) -> ReferenceProgram:
        return ReferenceProgram(prepare(graph, self.target, self.settings)[0])
