import pytest
from support import catalog

from tests.conftest import cache_dir  # noqa: F401


@pytest.fixture(scope="session")
def shared():
    """The folder of real models and public test sets beside the checkout."""
    return catalog.SHARED


@pytest.fixture(scope="session")
def big_model():
    """A function from a name in `catalog.BIG_MODELS` to that model's path."""
    return catalog.big_model
