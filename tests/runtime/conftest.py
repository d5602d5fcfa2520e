import pytest

import tensorkiln as tk
from runtime import plans


@pytest.fixture(scope="session")
def bundle():
    return plans.build(plans.layers())


@pytest.fixture
def model(bundle):
    with tk.Model(bundle, 2) as opened:
        yield opened


@pytest.fixture
def folder(bundle, tmp_path):
    bundle.save(tmp_path / "net")
    return tmp_path / "net"
