"""Every variant in the shared lists of leaky-ReLU and reduce-max microkernels, and those that need qemu."""

import pytest
from cli import test_kernels as cases
from commands import strop
from kernel_assembly import assert_parameters_are_real

from strop.simd.targets import find_target, runs_here
from strop.tools.microkernels import find_kernels


@pytest.mark.parametrize(("file", "count"), [("f32-vlrelu.yaml", 22), ("f32-rmax.yaml", 44)])
def test_listed_variants(shared, file, count):
    path = shared / "microkernels" / file
    outcome = strop("kernels", "test", path, "--json")
    assert (outcome.status, len(outcome.json)) == (0, count), outcome.out
    for row in outcome.json:
        absent = "avx512f" in row["name"] and not runs_here(find_target("avx512f"))
        assert row["status"] == ("not run" if absent else "passed")
    for kernel in find_kernels(path):
        assert_parameters_are_real(kernel.name)


@pytest.mark.parametrize(
    "name", ["vlrelu neon_x8", "rmax neon_u4", "rmax neon_u16_acc2", "rmax rvv_u1v", "rmax rvv_u4v"]
)
def test_a_kernel_passes_under_qemu(name):
    cases.test_a_name_gives_the_instructions_and_passes("xnn_f32_{}_ukernel__{}".format(*name.split()))


@pytest.mark.parametrize("step", [-1, 1])
def test_a_load_just_outside_the_input_fails_under_qemu(monkeypatch, step):
    cases.test_a_load_just_outside_the_input_fails(monkeypatch, "neon-u8", step)


def test_a_kernel_is_a_callable_under_qemu():
    cases.test_a_kernel_is_a_callable("neon")
