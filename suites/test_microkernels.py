"""Every variant in the shared lists of leaky-ReLU and reduce-max microkernels."""

import pytest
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
