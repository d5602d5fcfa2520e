"""A quick sample of what scripts/fuzz_graphs.py runs at length."""

import pytest

from compiler.differential import check_compiled, check_passes
from property_tests import seeds


@pytest.mark.parametrize("seed", seeds(80))
def test_the_passes_keep_the_meaning(seed):
    check_passes(seed)


@pytest.mark.parametrize("seed", seeds(10))
def test_the_compiled_graph_agrees(seed):
    check_compiled(seed)
