import random

import pytest

from property_tests import seeds
from tensorkiln.graph.regions import convex_regions


def regions_of(edges, providers):
    return convex_regions(list(providers), lambda node: [a for a, b in edges if b == node], providers.get)


def test_a_path_through_another_provider_cuts_a_region_in_two():
    edges = ["ab", "bc", "cd", "bd", "de"]
    assert regions_of(edges, dict(zip("abcde", "GGCGG", strict=True))) == [["a", "b"], ["c"], ["d", "e"]]


def test_a_path_beside_another_provider_does_not():
    assert regions_of(["ab", "ac", "cd"], dict(zip("abcd", "GCGG", strict=True))) == [["a", "c", "d"], ["b"]]


@pytest.mark.parametrize("seed", seeds(50))
def test_no_cut_makes_a_cycle(seed):
    rng = random.Random(seed)
    providers = {node: rng.choice("AAAB" if seed % 2 else "ABC") for node in range(rng.randrange(1, 40))}
    edges = [(rng.randrange(b), b) for b in providers for _ in range(rng.randrange(3)) if b]
    regions = regions_of(edges, providers)
    order = [node for region in regions for node in region]
    assert sorted(order) == list(providers)
    assert all(len({providers[node] for node in region}) == 1 for region in regions)
    # Every edge leads forwards although each region is run in one piece.
    assert all(order.index(a) < order.index(b) for a, b in edges)
