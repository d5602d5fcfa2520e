import pytest

import tensorkiln as tk
from compiler.networks import network
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model


@pytest.fixture(scope="session")
def compilation():
    return compile_model(network(), Options(name="net"))


@pytest.fixture
def model(compilation):
    with tk.Model(compilation.bundle, threads=3) as opened:
        yield opened
