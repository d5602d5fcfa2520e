"""Every kernel family against NumPy, under a seeded sample of the candidates that the tuner may pick."""

import zlib
from dataclasses import replace
from functools import partial

import pytest

from property_tests import seeds
from schedules import graph_generators
from schedules.candidate_checks import TARGETS, check_generated
from tensorkiln.algorithms.bilinear import POINT_COUNTS
from tensorkiln.kernel.attention_stages import KeyWindow
from tensorkiln.ops.primitives.attention import Attention
from tensorkiln.ops.primitives.reindex import transpose

FAMILIES = [
    (graph_generators.dense, "contraction"),
    (graph_generators.one_row, "contraction"),
    (graph_generators.other_dtypes, "contraction"),
    (graph_generators.batched, "contraction"),
    (graph_generators.picked_matrices, "contraction"),
    (graph_generators.direct, "contraction"),
    (graph_generators.one_and_three_axes, "contraction"),
    (graph_generators.grouped, "contraction"),
    (graph_generators.winograd, "winograd"),
    (graph_generators.general_winograd, "winograd"),
    (graph_generators.widely_padded, "clamped_contraction"),
    (graph_generators.widely_padded_channels, "clamped_window"),
    (graph_generators.planes, "planar_window"),
    (graph_generators.depthwise, "window"),
    (graph_generators.pooling, "window"),
    (graph_generators.band, "band"),
    (graph_generators.tall_channels, "rolling_window"),
    (graph_generators.few_channels, "folded_window"),
    (graph_generators.few_outputs, "folded_contraction"),
    (graph_generators.reduction, "reduce"),
    (graph_generators.search, "reduce"),
    (graph_generators.rows, "rows"),
    (graph_generators.attention, "attention"),
    (graph_generators.windowed_attention, "attention"),
    (graph_generators.movement, "map"),
    (graph_generators.transposition, "map"),
    (graph_generators.pixels, "map"),
]


def seeds_for(name, count):
    """Consecutive, so that every other one is symbolic, and different for each test."""
    return [zlib.crc32(name.encode()) + seed for seed in seeds(count)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("draw", "family"), FAMILIES, ids=[draw.__name__ for draw, _ in FAMILIES])
def test_family(draw, family, target):
    labels = check_generated(draw, seeds_for(draw.__name__ + target, 8 if target == "host" else 3), target, family)
    assert any(label.startswith(family) for label in labels)


@pytest.mark.parametrize("draw", [graph_generators.dense, graph_generators.direct, graph_generators.winograd])
def test_tiles_of_half_the_width(draw, monkeypatch):
    monkeypatch.setitem(TARGETS, "split", replace(TARGETS["host"], vector_bytes=64, registers=32, splits_vectors=True))
    monkeypatch.setattr(graph_generators, "_columns", lambda s: s.pick(21, 24))
    assert any("x24" in label for label in check_generated(draw, seeds_for(draw.__name__, 2), "split", "x24"))


@pytest.mark.parametrize("target", TARGETS)
def test_chains(target, monkeypatch):
    monkeypatch.setattr("tensorkiln.fusion.chains._cheapest_cuts", lambda run, cache_bytes: [run])
    labels = check_generated(graph_generators.chain, seeds_for(target, 4 if target == "host" else 2), target, "chain")
    assert any(label.startswith("chain") for label in labels)


def test_chunks_of_one_key_that_most_queries_do_not_see():
    def draw(s):
        keys = transpose(s.input(1, 1, 8), (0, 2, 1))
        return s.graph.add(Attention((), True, KeyWindow(first=0)), s.input(1, 5, 8), keys, s.input(1, 1, 3))

    assert check_generated(draw, [0], "sse2", "chunked")[0].startswith("chunked")


@pytest.mark.parametrize(
    ("size", "points"),
    [(size, n) for size in [(3, 3), (2, 2), (5, 5), (1, 3)] for n in POINT_COUNTS if n > max(size)],
    ids=str,
)
def test_winograd_with_every_point_count(size, points):
    wanted = f"points=({points if size[0] > 1 else 1},{points})"
    labels = check_generated(
        partial(graph_generators.winograd, size=size), seeds_for(wanted + str(size), 3), "host", wanted
    )
    assert any(wanted in label for label in labels)


@pytest.mark.parametrize(
    ("draw", "setting"),
    [
        (graph_generators.dense, "rows_outside=True"),
        (graph_generators.direct, "whole_image=True"),
        (graph_generators.direct, "staging=step"),
        (graph_generators.depthwise, "slides=False"),
        (graph_generators.attention, "packs_values=True"),
        (graph_generators.attention, "packs_values=False"),
        (graph_generators.attention, "attention mixed"),
        (graph_generators.windowed_attention, "chunked_attention"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_each_structural_choice(draw, setting):
    labels = check_generated(draw, seeds_for(setting, 4), "sse2", setting)  # The same draws on every machine.
    assert any(setting in label for label in labels)
