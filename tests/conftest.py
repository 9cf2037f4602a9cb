import os

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """An empty code cache, for this process and those that it starts."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STROP_CACHE_DIR", str(folder))
        yield folder
