"""A quick sample of what scripts/fuzz_graphs.py runs at length."""

import pytest

from compiler.differential import check_compiled, check_passes
from compiler.random_graphs import random_graph
from compiler.random_shapes import random_shape_graph
from property_tests import seeds


@pytest.mark.parametrize("generate", [random_graph, random_shape_graph])
@pytest.mark.parametrize("seed", seeds(60))
def test_the_passes_keep_the_meaning(generate, seed):
    check_passes(generate, seed)


@pytest.mark.parametrize("generate", [random_graph, random_shape_graph])
@pytest.mark.parametrize("seed", seeds(7))
def test_the_compiled_graph_agrees(generate, seed):
    check_compiled(generate, seed)
