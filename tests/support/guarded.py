"""Run generated code with an unreadable page against each of its buffers, and compare it with the reference device."""

import os
from dataclasses import replace
from functools import cached_property

import numpy as np

import strop
from strop.codegen.emit.harness import link_harness
from strop.codegen.generate import generate
from strop.codegen.select.families import check_names
from strop.devices.emulated import EmulatedProgram, emulator_for
from strop.devices.native.bridge import call_words
from strop.devices.prepared import PreparedDevice
from strop.devices.protocol import State
from strop.ir.dims import evaluate
from strop.passes.decompose import decompose
from strop.settings import DEFAULT
from strop.simd import llvm
from strop.simd.products import FLOATS, integer_product
from strop.simd.target import Target
from strop.simd.targets import TARGETS, find_target, runs_here
from strop.simd.targets.x86 import PAIRED, PAIRED_INT16
from strop.tools.microkernels.fences import fenced


def modelled(name, vector_bytes, *products):
    """The widths, registers and products of an instruction set that this CPU may lack, on the portable defaults."""
    host = find_target("host")
    return Target(
        name, host.triple, host.cpu, host.features, vector_bytes, 32, host.has_fma, products=(FLOATS, *products)
    )


INT16_PRODUCT = integer_product("int16", "int16", 2)
KERNEL_TARGETS = {
    "scalar": find_target("scalar"),
    **{name: find_target(name) for name, target in TARGETS.items() if runs_here(target)},
    "wide-unsigned-dot": modelled("wide", 64, integer_product("uint8", "int8", 4), INT16_PRODUCT),
    "narrow-signed-dot": modelled("narrow", 16, integer_product("int8", "int8", 4)),
    "wide-adders": replace(modelled("adders", 64, INT16_PRODUCT, PAIRED, PAIRED_INT16), has_tables=True),
    "narrow-int16": modelled("int16", 16, INT16_PRODUCT),
}
HOST = find_target("host").name
ALL_TARGETS = {**TARGETS, **KERNEL_TARGETS, "host": find_target("host")}
if CHOSEN := os.environ.get("STROP_KERNEL_TARGETS"):  # others to sweep instead, emulated ones too
    KERNEL_TARGETS = {name: find_target(name) for name in CHOSEN.split(",")}
    ALL_TARGETS |= KERNEL_TARGETS


class Guarded:
    def __init__(self, function, specs, target, threads=1, settings=DEFAULT, **changes):
        check_names(settings)
        self.target = target = replace(ALL_TARGETS[target], **changes)
        self.graph, self.settings = function if specs is None else strop.trace(function, *specs), settings
        self.generated = generate(decompose(self.graph).graph, target, threads, settings=settings)
        if runs_here(target):
            self.library = llvm.Library(llvm.compile_object(str(self.generated.module), target), ["entry"])
        else:
            self.emulated = EmulatedProgram(
                link_harness(self.generated), self.generated.interface, emulator_for(target)
            )

    @property
    def chosen(self):
        """The candidate that was built for each layer."""
        return [choice.chosen for choice in self.generated.choices]

    @cached_property
    def reference(self):
        return strop.load(self.graph, device="reference")

    @cached_property
    def prepared(self):
        return PreparedDevice(self.target, self.settings).compile(decompose(self.graph).graph)

    def sizes(self, arrays):
        return {str(dim): n for value, x in zip(self.graph.inputs, arrays) for dim, n in zip(value.shape, x.shape)}

    def run_prepared(self, arrays):
        """The results by the NumPy meanings of the kernels that were chosen."""
        return self.prepared.run(arrays, self.sizes(arrays), State())

    def run(self, arrays, at_end, pool=0):
        interface, sizes = self.generated.interface, self.sizes(arrays)
        if hasattr(self, "emulated"):
            return self.emulated.run(arrays, sizes, State())
        shapes = [[evaluate(dim, sizes) for dim in type.shape] for type in interface.outputs]
        outputs = [fenced(np.full(shape, 85, type.dtype), at_end) for shape, type in zip(shapes, interface.outputs)]
        tensors = [fenced(x, at_end) for x in arrays] + outputs
        arena = np.full(interface.arena_bytes(sizes), 0xFF, np.uint8)
        io, dims = np.array([x.ctypes.data for x in tensors]), np.array([sizes[s] for s in interface.symbols], np.int64)
        blocks = [fenced(block, at_end) for block in (self.generated.weights, arena, np.zeros(0), io, dims)]
        assert call_words(self.library["entry"], *[block.ctypes.data for block in blocks], pool) == 0
        return outputs

    def check(self, *arrays, terms=0, share=0):
        """Results must be equal to the bit, unless they are float sums of `terms` terms, which may be off by about
        their root in the last place, or from several layers, which may be off by a `share` of the largest."""
        expected = self.reference.run(*arrays)
        for at_end in (True, False):
            for got, want in zip(self.run(arrays, at_end), expected, strict=True):
                if want.dtype.kind == "f" and (terms or share):
                    tolerance = share or 4 * np.finfo(want.dtype).eps * terms**0.5
                    scale = np.abs(want[np.isfinite(want)]).max(initial=0) * (terms != 1)
                    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale, strict=True)
                else:
                    np.testing.assert_array_equal(got, want, strict=True)
                    np.testing.assert_array_equal(*[np.signbit(each[want == 0]) for each in (got, want)])


def check(function, *arrays, target, terms=0, share=0, **options):
    guarded = Guarded(function, arrays, target, **options)
    guarded.check(*arrays, terms=terms, share=share)
    return guarded.generated


def noise(rng, shape, dtype):
    """Floats around 0; integers over their whole range, with the extremes well represented."""
    dtype = np.dtype(dtype)
    if dtype.kind in "fb":
        return np.asarray(rng.standard_normal(shape) > 0 if dtype == bool else rng.standard_normal(shape), dtype)
    span = np.iinfo(dtype)
    values = rng.integers(span.min, span.max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.3, rng.choice(np.array([span.min, span.max, 0], dtype), shape), values)
