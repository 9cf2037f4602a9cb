"""The IR for AVX-512 and AVX-VNNI, run on any x86 CPU: each intrinsic that qemu lacks is replaced by its definition.

That checks all that strop generates for those targets, but not LLVM's choice of their instructions.
"""

import re

import numpy as np
import pytest
from support import catalog

import strop
from strop import formats
from strop.operators import primitives as p
from strop.simd import Function, Module, Vec, join, llvm, select, targets

F32, I8, U8, I16, I32 = map(np.dtype, ("f4", "i1", "u1", "i2", "i4"))


def products(a, b, group):
    wide = a.to(I32) * b.to(I32)
    return sum(wide.shuffle(range(first, wide.lanes, group)) for first in range(group))


def shuffle_bytes(table, at):
    stored = table.fn.stack(U8, 64)
    stored.store(table)
    places = (at & 15).to(I32) + table.fn.numbers([lane // 16 * 16 for lane in range(64)], I32)
    return select(at >= 128, 0, table.fn.target.gather(stored, places, None))


def permute_bytes(low, at, high):
    stored = low.fn.stack(U8, 128)
    stored.store(join([low, high]))
    return low.fn.target.gather(stored, (at & 127).to(I32), None)


def pack(a, b, dtype):
    order = np.arange(2 * a.lanes).reshape(2, 4, -1).swapaxes(0, 1).ravel().tolist()
    return a.shuffle(order, b).max(np.iinfo(dtype).min).min(np.iinfo(dtype).max).to(dtype)


def scale(x, n, *_):
    power = ((n.max(-1000.0).min(1000.0).intrinsic("floor").to(np.int64) + 1023) << 52).bits(np.float64)
    return select(n.is_nan(), n, (x.to(np.float64) * power).to(F32))


# By name: the operands' types and lanes, and the meaning as Intel's manual gives it.
DEFINITIONS = {
    **{
        f"vpdpbusd.{32 * n}": ([(I32, n), (U8, 4 * n), (I8, 4 * n)], lambda total, a, b: total + products(a, b, 4))
        for n in (4, 8, 16)
    },
    **{
        f"vpdpwssd.{32 * n}": ([(I32, n), (I16, 2 * n), (I16, 2 * n)], lambda total, a, b: total + products(a, b, 2))
        for n in (4, 8, 16)
    },
    "packssdw.512": ([(I32, 16)] * 2, lambda a, b: pack(a, b, I16)),
    "packsswb.512": ([(I16, 32)] * 2, lambda a, b: pack(a, b, I8)),
    "packuswb.512": ([(I16, 32)] * 2, lambda a, b: pack(a, b, U8)),
    "vpermi2var.qi.512": ([(U8, 64)] * 3, permute_bytes),
    "pmaddw.d.512": ([(I16, 32)] * 2, lambda a, b: products(a, b, 2)),
    "pmaddubs.w.512": ([(U8, 64), (I8, 64)], lambda a, b: products(a, b, 2).max(-32768).min(32767).to(I16)),
    "pshuf.b.512": ([(U8, 64)] * 2, shuffle_bytes),
    "max.ps.512": ([(F32, 16), (F32, 16), (I32, 1)], lambda a, b, _: select(a > b, a, b)),
    "min.ps.512": ([(F32, 16), (F32, 16), (I32, 1)], lambda a, b, _: select(a < b, a, b)),
    "mask.scalef.ps.512": ([(F32, 16)] * 3 + [(I16, 1), (I32, 1)], scale),
}


def definition(name, host):
    fn, module, (types, meaning) = Function(host), Module(host), DEFINITIONS[name]
    operands = [Vec(fn, f"%p{i}", *type) for i, type in enumerate(types)]
    result = meaning(*operands)
    fn.parameters, fn.returns = list(map(str, operands)), result.type
    fn.ret(result)
    module.add(fn, f"defined.{name}", public=True)
    return module.definitions[0]


@pytest.fixture(params=["avx512vbmi", "avx512vnni", "avx512f", "avxvnni"])
def target(request, monkeypatch, tmp_path):
    host, compile_object = targets.find_target("host"), llvm.compile_object

    def compile_for_host(ir, target, quick=False):
        names = set(re.findall(r"@llvm\.x86\.avx512\.([\w.]+)", ir))
        ir = "\n".join([ir.replace("@llvm.x86.avx512.", "@defined."), *[definition(name, host) for name in names]])
        return compile_object(ir, host, quick)

    monkeypatch.setattr(llvm, "compile_object", compile_for_host)
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path))  # no other test may find this code
    monkeypatch.setattr(targets, "runs_here", lambda _: True)
    return request.param


@pytest.mark.parametrize("name", ["tiny_resnet8", "tiny_vww", "dtln", "wakeword", "blazeface", "silero"])
def test_models_give_the_hosts_results(name, target):
    (benchmark,) = catalog.benchmarks(name)
    graph = formats.read(benchmark.path.read_bytes())  # a graph is never cached
    model, expected = strop.load(graph, target=target, threads=1), strop.load(graph, device="reference")
    inputs = benchmark.inputs(model.inputs)
    for got, want in zip(model.run(*inputs), expected.run(*inputs), strict=True):
        tolerance = 1e-4 * max(np.ptp(want), want.size == 1) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, strict=True)


def test_tables_maths_and_weights_with_a_zero_point(target):
    rng = np.random.default_rng(0)
    x = np.float32([*np.linspace(-110, 95, 997), np.nan, np.inf, -np.inf])
    pixels, weights = (rng.integers(0, 256, shape, np.uint8) for shape in [(1, 5, 9, 37), (70, 3, 3, 37)])

    def network(x, pixels):
        total = p.convolve(p.cast(pixels, I16) - 7, p.constant(weights.astype(I16) - 90), pads=((1, 1), (1, 1)))
        tables = [p.take(weights.ravel()[:256], pixels), p.take(x, pixels)]
        return [total, *tables, p.maximum(x, 0.0), p.minimum(x, 0.0), p.exp(x), p.sigmoid(x), p.tanh(x)]

    graph = strop.trace(network, x, pixels)
    results = [strop.load(graph, **options).run(x, pixels) for options in ({"target": target}, {"device": "reference"})]
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, rtol=5e-7 if want.dtype.kind == "f" else 0, atol=1e-37, strict=True)
