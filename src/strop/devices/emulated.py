"""The emulated device: code for a target that this CPU lacks, run under qemu or wasmtime."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, TypeAlias

import numpy as np

from strop import system
from strop.codegen.emit import harness
from strop.codegen.emit.harness import LENGTH, OFFSETS, PAGE, STATUS, SYSTEM_CALLS, link_harness
from strop.codegen.generate import generate
from strop.codegen.interface import Interface
from strop.devices.protocol import Device, Program, State
from strop.errors import InputError, StropError
from strop.ir import Graph
from strop.ir.dims import evaluate, round_up
from strop.settings import DEFAULT, Settings
from strop.simd.target import Target
from strop.storage.memory import ALIGNMENT

VECTOR_BITS = ("128", "256", "512", "1024")


class EmulatedDevice(Device):
    def __init__(self, target: Target, settings: Settings = DEFAULT) -> None:
        self.target, self.settings = target, settings
        emulator_for(target).check()

    def compile(self, graph: Graph) -> EmulatedProgram:
        generated = generate(graph, self.target, settings=self.settings)
        return EmulatedProgram(link_harness(generated), generated.interface, emulator_for(self.target))


def emulator_for(target: Target) -> Emulator:
    machine = target.architecture
    if machine == "wasm32":
        return Wasmtime()
    if target.qemu_board:
        return Board("qemu-system-arm", target.qemu_board)
    if not (target.qemu_cpu or (target.needs_helpers and machine in SYSTEM_CALLS)):
        raise InputError(f"neither this CPU nor qemu runs {target.name}; `strop compile` can still export for it")
    return Qemu(f"qemu-{machine.replace('thumb', 'arm')}", target.qemu_cpu)


@dataclass(eq=False)
class EmulatedProgram(Program):
    """A region's code for an emulator.

    Each run lays out an image, as `codegen.emit.harness` describes it, and starts the code afresh.
    """

    code: bytes
    interface: Interface = field()  # with no default, unlike `Program`
    emulator: Emulator
    cacheable = True

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        interface = self.interface
        block = state.block(interface.variables)
        outputs = [np.empty([evaluate(dim, sizes) for dim in type.shape], type.dtype) for type in interface.outputs]
        arrays = [block, np.array([sizes[name] for name in interface.symbols], np.int64), *inputs, *outputs]
        image, copies = _lay_out(arrays, interface.arena_bytes(sizes))
        self.emulator.run(self.code, image)
        block[...] = copies[0]
        if status := image.view(np.int64)[STATUS]:
            raise InputError(interface.problems[status - 1])
        return [copy.copy() for copy in copies[len(copies) - len(outputs) :]]


def _lay_out(arrays: Sequence[np.ndarray], arena_bytes: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """An image that ends with the arena, and the copy of each array in it."""
    sizes = [8 * (OFFSETS + 1 + len(arrays)), *[array.nbytes for array in arrays], arena_bytes]
    *starts, _, end = np.cumsum([round_up(size, ALIGNMENT) for size in sizes]).tolist()
    image = np.full(int(round_up(end, PAGE)), 0xA5, np.uint8)  # not zeros, which would hide a read before a write
    words = image.view(np.int64)
    words[LENGTH] = image.size
    words[OFFSETS : OFFSETS + 1 + len(arrays)] = [image.size - round_up(arena_bytes, ALIGNMENT), *starts]
    copies: list[np.ndarray] = [np.ndarray(a.shape, a.dtype, image, start) for a, start in zip(arrays, starts)]
    for copy, array in zip(copies, arrays):
        copy[...] = array
    return image, copies


@dataclass(frozen=True)
class Qemu:
    program: str
    cpu: str
    options: tuple[str, ...] = ()

    def check(self) -> None:
        if not shutil.which(self.program):
            raise InputError(f"this target runs under {self.program}: install qemu-user (apt-get install qemu-user)")

    def run(self, code: bytes, image: np.ndarray) -> None:
        self.check()
        bits = os.environ.get("STROP_RVV_BITS", VECTOR_BITS[0])
        if bits not in VECTOR_BITS:
            raise InputError(f"STROP_RVV_BITS must be one of {', '.join(VECTOR_BITS)}, not {bits!r}")
        with _in_memory(code) as program, _in_memory(image.data) as file:
            cpu = ["-cpu", self.cpu.format(bits=bits)] if self.cpu else []
            _emulate([self.program, *cpu, *self.options, _path(program)], [program], file)
            file.seek(0)
            image[...] = np.fromfile(file, np.uint8)


@dataclass(frozen=True)
class Board:
    """A microcontroller whose memory is a sparse file."""

    program: str
    machine: str
    options: tuple[str, ...] = ()

    def check(self) -> None:
        if not shutil.which(self.program):
            raise InputError(f"this target runs under {self.program}: install it (apt-get install {self.program})")

    def run(self, code: bytes, image: np.ndarray) -> None:
        self.check()
        if len(code) > harness.BOARD_IMAGE or image.size > harness.BOARD_IMAGE:
            raise InputError(f"the board has {harness.BOARD_IMAGE >> 20} MB for weights, and as much for tensors")
        with _in_memory(code) as program, _in_memory(b"") as file:
            file.truncate(harness.BOARD_BYTES)
            file.seek(harness.BOARD_IMAGE)
            image.tofile(file)
            memory = f"memory-backend-file,id=memory,mem-path={_path(file)},size={harness.BOARD_BYTES},share=on"
            command = [self.program, "-machine", f"{self.machine},memory-backend=memory", "-object", memory]
            command += ["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-kernel", _path(program)]
            _emulate([*command, *self.options], [program, file], subprocess.DEVNULL)
            file.seek(harness.BOARD_IMAGE)
            image[...] = np.fromfile(file, np.uint8, image.size)


@contextlib.contextmanager
def _in_memory(data: bytes | memoryview) -> Iterator[IO[bytes]]:
    """A file that touches no disk, since a program holds its model's weights."""
    with open(system.memory_file(), "w+b") as file:
        file.write(data)
        file.flush()
        file.seek(0)
        yield file


def _path(file: IO[bytes]) -> str:
    return f"/proc/self/fd/{file.fileno()}"


def _emulate(command: Sequence[str], files: Sequence[IO[bytes]], stdin: Any) -> None:
    descriptors = [file.fileno() for file in files]
    done = subprocess.run(command, stdin=stdin, pass_fds=descriptors, cwd="/", capture_output=True, text=True)
    if done.returncode:
        raise StropError(f"{command[0]} ended with status {done.returncode}: {done.stderr.strip()}")


@dataclass(frozen=True)
class Wasmtime:
    def check(self) -> None:
        if not importlib.util.find_spec("wasmtime"):
            raise InputError("this target runs under wasmtime: install strop's `export` extra")

    def run(self, code: bytes, image: np.ndarray) -> None:
        self.check()
        import wasmtime

        engine, module = _compiled(code)
        store = wasmtime.Store(engine)
        exports: Any = wasmtime.Instance(store, module, []).exports(store)
        try:
            start = exports["memory"].grow(store, image.size // PAGE) * PAGE
            memory = np.frombuffer(exports["memory"].get_buffer_ptr(store), np.uint8)[start:]
            memory[...] = image
            exports["run"](store, start)
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            raise StropError(f"wasmtime stopped: {error}") from error
        image[...] = memory


Emulator: TypeAlias = Qemu | Board | Wasmtime


@functools.lru_cache(maxsize=8)
def _compiled(code: bytes) -> tuple[Any, Any]:
    import wasmtime

    atexit.register(_compiled.cache_clear)  # wasmtime cannot free these once Python is taking modules down
    engine = wasmtime.Engine()
    return engine, wasmtime.Module(engine, code)
