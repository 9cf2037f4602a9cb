import os
import sys

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")


def pytest_configure(config):
    for name in ("linux", "win32"):
        config.addinivalue_line("markers", f"{name}: a test of something that only this system has")


def pytest_collection_modifyitems(items):
    others = {"linux", "win32"} - {sys.platform}
    items[:] = [item for item in items if not any(map(item.get_closest_marker, others))]


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """An empty code cache, for this process and those that it starts."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STROP_CACHE_DIR", str(folder))
        yield folder
