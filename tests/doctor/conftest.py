import pytest
from support.workshop import HOST, Workshop


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("host")).program("host", source=HOST)
