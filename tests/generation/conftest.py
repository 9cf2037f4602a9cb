import pytest
from decoder_folders import write_decoder

import strop


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture
def decoder(folder):
    return strop.Decoder(folder, threads=1)
