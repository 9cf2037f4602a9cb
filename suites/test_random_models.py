"""Random one- and several-layer TFLite models against LiteRT's reference kernels.

STROP_RANDOM_MODELS sets how many, STROP_RANDOM_SEED the first seed, and STROP_RANDOM_DEVICES where they run.
"""

import os

import pytest
import random_layers  # noqa: F401
import random_recurrent  # noqa: F401
from random_models import check, draw

COUNT = int(os.environ.get("STROP_RANDOM_MODELS", "250"))
FIRST = int(os.environ.get("STROP_RANDOM_SEED", "0"))
DEVICES = os.environ.get("STROP_RANDOM_DEVICES", "reference,native").split(",")


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_model(seed):
    draft = draw(seed)
    print(*draft.names, sep="\n")
    check(draft, DEVICES)
