import pytest

from support.api import Offline
from support.pictures import write_tiny_smolvlm


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return write_tiny_smolvlm(tmp_path_factory.mktemp("tiny-smolvlm"))


@pytest.fixture(scope="session")
def front(tiny_vlm):
    return Offline(tiny_vlm)
