"""Where a call's time goes, layer by layer, and what this machine could do at best."""

from __future__ import annotations

import functools
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.codegen.bands.chain import Chain, parts_of
from strop.codegen.generate import Generated, generate
from strop.codegen.schedule.items import Item, items_within
from strop.codegen.select.chooser import Choice
from strop.devices.native import NativeDevice, NativeProgram
from strop.devices.protocol import Device, Program, State
from strop.errors import InputError
from strop.ir import Graph, TensorType
from strop.ir.dims import evaluate, product
from strop.ir.facts import Facts
from strop.ir.inner import inner_symbols
from strop.kernels.step import Step, View
from strop.runtime.compiler import Compiler
from strop.runtime.declared import Declared
from strop.runtime.dispatch import Dispatcher
from strop.runtime.peaks import peaks
from strop.runtime.plan import Plan
from strop.simd import llvm
from strop.simd.targets import find_target

if TYPE_CHECKING:
    from strop.runtime.model import Model

__all__ = ["Block", "Layer", "Profile", "measure_layers", "peaks"]
BUDGET = 0.5  # seconds of runs to take medians over


@dataclass
class Layer:
    """One kernel, or a chain or loop of them. `reads` and `writes` are numbers of buffers."""

    name: str
    fused: list[str]
    kernel: str
    seconds: float
    macs: int
    bytes: int
    integer: bool
    region: int
    reads: list[int]
    writes: list[int]
    assembly: Callable[[], str] = field(repr=False)
    choices: list[Choice] = field(default_factory=list)  # of its kernels


@dataclass
class Block:
    """A buffer in the arena, and the first and last layer that use it."""

    id: int
    offset: int
    size: int
    first: int
    last: int


@dataclass
class Profile:
    seconds: float  # of a call without profiling
    arena_bytes: int
    layers: list[Layer] = field(default_factory=list)
    buffers: list[Block] = field(default_factory=list)


def measure_layers(model: Model, arrays: list[np.ndarray], declared: Declared, compiler: Compiler) -> Profile:
    device = model.options.open_device()
    if not isinstance(device, NativeDevice):
        raise InputError(
            "only code that runs on this CPU can be profiled; use the native device and a target that it has"
        )
    timer = _TimingDevice(device)
    timed = Dispatcher(declared, _TimedPlans(compiler, timer), model.state)
    timed.run(arrays)
    seconds: list[float] = []
    began = time.perf_counter()
    while len(seconds) < 5 or (time.perf_counter() < began + BUDGET and len(seconds) < 500):
        timed.run(arrays)
        model.run(*arrays)
        start = time.perf_counter()
        model.run(*arrays)
        seconds.append(time.perf_counter() - start)
    profile, numbers = Profile(statistics.median(seconds), 0), dict[Any, int]()
    for region, program in enumerate(program for program in timer.programs if program.readings):
        _add_region(profile, region, program, numbers)
    return profile


@dataclass
class _TimedPlans:
    compiler: Compiler
    device: _TimingDevice
    plans: dict[Any, Plan] = field(default_factory=dict)
    dropped: int = 0

    def plan(self, facts: Facts, cause: Callable[[], str]) -> Plan:
        if facts.key not in self.plans:
            self.plans[facts.key] = self.compiler.compile(facts, self.device)
        return self.plans[facts.key]


@dataclass
class _TimingDevice(Device):
    device: NativeDevice
    programs: list[_TimedProgram] = field(default_factory=list)

    def compile(self, graph: Graph) -> _TimedProgram:
        device = self.device
        generated = generate(graph, device.target, device.threads, timed=True, settings=device.settings)
        self.programs.append(_TimedProgram(generated, device))
        return self.programs[-1]


class _TimedProgram(Program):
    def __init__(self, generated: Generated, device: NativeDevice) -> None:
        self.generated, self.target = generated, device.target
        clock = TensorType(np.int64, [len(generated.items) + 1])
        interface = replace(generated.interface, outputs=(*generated.interface.outputs, clock))
        code = llvm.compile_object(str(generated.module), device.target)
        self.program = NativeProgram(llvm.Library(code, ["entry"]), generated.weights, interface, device.threads)
        self.interface = generated.interface
        self.readings: list[np.ndarray] = []
        self.sizes: dict[str, int] = {}

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        *outputs, readings = self.program.run(inputs, sizes, state)
        self.readings.append(readings)
        self.sizes = self.generated.interface.with_derived(sizes)
        return outputs

    @functools.cached_property
    def listing(self) -> dict[str, str]:
        text = llvm.compile_assembly(str(self.generated.module), self.target)
        return dict(re.findall(r"^(\w+):[^\n]*\n(.*?)^\.?Lfunc_end", text, re.MULTILINE | re.DOTALL))

    def assembly(self, kernels: Sequence[str]) -> str:
        return "\n".join(f"{kernel}:\n{self.listing.get(kernel, '')}" for kernel in kernels)


def _add_region(profile: Profile, region: int, program: _TimedProgram, numbers: dict[Any, int]) -> None:
    generated = program.generated
    dims = [dim for item in generated.items for step in _steps(item) for dim in (*step.extents, step.macs)]
    sizes = program.sizes | dict.fromkeys(inner_symbols(dims), 1)  # they change within a call
    seconds = np.median(np.diff(program.readings), axis=0) / _clock_rate()
    profile.arena_bytes = max(profile.arena_bytes, generated.interface.arena_bytes(sizes))
    blocks: dict[Any, Block] = {}
    unlisted: dict[str, list[Choice]] = {}
    # A layer's choices go with its product, if it has one, and not with the steps that prepare its operands.
    products = {step.layers[0] for item in generated.items for step in _steps(item) if step.macs != 0 and step.layers}
    for choice in generated.choices:
        unlisted.setdefault(choice.layer, []).append(choice)
    for item, kernels, spent in zip(generated.items, generated.kernels, seconds):
        steps = _steps(item)
        outer = [
            (step, view) for step in steps for view in step.views if view.buffer and view.buffer.region != "scratch"
        ]
        reads, writes = set[int](), set[int]()
        for step, view in outer:
            buffer = view.buffer
            assert buffer
            if buffer.region != "weights":
                number = numbers.setdefault(buffer, len(numbers))
                (writes if view is step.views[0] else reads).add(number)
            if buffer.region == "arena":
                place = evaluate(buffer.position, sizes), evaluate(buffer.nbytes, sizes)
                blocks.setdefault(buffer, Block(number, *place, len(profile.layers), 0)).last = len(profile.layers)
        names = [name for name in dict.fromkeys(name for step in steps for name in step.layers) if name]
        own = [step.layers[0] for step in steps if step.macs != 0 and step.layers]
        own += [name for step in steps for name in step.layers if name not in products]
        layer = Layer(
            name=names[0] if names else type(item).__name__.lower(),
            fused=names,
            kernel=" + ".join(dict.fromkeys(kernel.rsplit("_", 1)[0] for kernel in kernels)) or "check",
            seconds=float(spent),
            macs=evaluate(sum(step.macs for step in steps), sizes),
            bytes=sum(_bytes(step, view, sizes) for step, view in outer),
            integer=any(step.macs != 0 and step.views[1].dtype.kind != "f" for step in steps),
            region=region,
            reads=sorted(reads - writes),
            writes=sorted(writes),
            assembly=functools.partial(program.assembly, kernels),
            choices=[choice for name in own for choice in unlisted.pop(name, [])],
        )
        profile.layers.append(layer)
    profile.buffers += blocks.values()


def _steps(item: Item | Chain) -> list[Step]:
    return [inner for part in parts_of(item) for inner in items_within(part) if isinstance(inner, Step)]


def _bytes(step: Step, view: View, sizes: Mapping[str, int]) -> int:
    assert view.buffer
    touched = product(extent for extent, stride in zip(step.extents, view.strides) if stride != 0) * view.dtype.itemsize
    whole = evaluate(view.buffer.nbytes, sizes)
    return whole if view is step.weights else min(evaluate(touched, sizes), whole)


@functools.cache
def _clock_rate() -> float:
    """Ticks of the CPU's counter in a second."""
    device = NativeDevice(find_target("host"))
    program, marks = _TimingDevice(device).compile(Graph([], [], [])), []
    for pause in (0, 0.05, 0):
        program.run([], {}, State())
        marks.append(time.perf_counter())
        time.sleep(pause)
    return float(program.readings[2][0] - program.readings[1][0]) / (marks[2] - marks[1])
