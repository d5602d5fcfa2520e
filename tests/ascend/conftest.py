import pytest

from ascend.simulator import build_machine


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    return build_machine(tmp_path_factory.mktemp("machine"))
