"""A quick sample of what scripts/fuzz_graphs.py runs at length."""

import pytest

from compiled.agreement import check_compiled, check_passes
from core.expressions import seeds


@pytest.mark.parametrize("seed", seeds(80))
def test_the_passes_keep_the_meaning(seed):
    check_passes(seed)


@pytest.mark.parametrize("seed", seeds(10))
def test_the_compiled_graph_agrees(seed):
    check_compiled(seed)
