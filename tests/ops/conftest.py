import pytest


@pytest.fixture(params=["reference", "native"])
def device(request):
    return request.param
