"""Block-quantised products on the targets that run under an emulator."""

import pytest
from block_weights import CASES, check_product
from guarded import ALL_TARGETS
from test_targets import EMULATED, LONG

from strop.simd.targets import find_target


@pytest.mark.parametrize("target", EMULATED)
@pytest.mark.parametrize("rounds", [False, True])
def test_products(target, rounds, monkeypatch):
    monkeypatch.setitem(ALL_TARGETS, target, find_target(target))
    for case in CASES if LONG else [CASES[(EMULATED.index(target) + rounds) % 5]]:
        check_product(target, rounds, case, [1, 13])
