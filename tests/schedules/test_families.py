"""Every kernel family against NumPy, under a seeded sample of the candidates that the tuner may pick."""

import zlib
from functools import partial

import pytest

from core.expressions import seeds
from schedules import sketches
from schedules.trials import TARGETS, run_trials
from tensorkiln.algorithms.winograd import POINT_COUNTS

FAMILIES = [
    (sketches.dense, "contraction"),
    (sketches.one_row, "contraction"),
    (sketches.other_dtypes, "contraction"),
    (sketches.batched, "contraction"),
    (sketches.direct, "contraction"),
    (sketches.one_and_three_axes, "contraction"),
    (sketches.grouped, "contraction"),
    (sketches.winograd, "winograd"),
    (sketches.depthwise, "window"),
    (sketches.pooling, "window"),
    (sketches.band, "band"),
    (sketches.reduction, "reduce"),
    (sketches.rows, "rows"),
    (sketches.attention, "attention"),
    (sketches.movement, "map"),
]


def seeds_for(name, count):
    """Consecutive, so that every other one is symbolic, and different for each test."""
    return [zlib.crc32(name.encode()) + seed for seed in seeds(count)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("draw", "family"), FAMILIES, ids=[draw.__name__ for draw, _ in FAMILIES])
def test_family(draw, family, target):
    labels = run_trials(draw, seeds_for(draw.__name__ + target, 8 if target == "host" else 3), target, family)
    assert any(label.startswith(family) for label in labels)


@pytest.mark.parametrize(
    ("size", "points"),
    [(size, n) for size in [(3, 3), (2, 2), (5, 5), (1, 3)] for n in POINT_COUNTS if n > max(size)],
    ids=str,
)
def test_winograd_with_every_point_count(size, points):
    wanted = f"points=({points if size[0] > 1 else 1},{points})"
    labels = run_trials(partial(sketches.winograd, size=size), seeds_for(wanted + str(size), 2), "host", wanted)
    assert any(wanted in label for label in labels)


@pytest.mark.parametrize(
    ("draw", "setting"),
    [
        (sketches.dense, "rows_outside=True"),
        (sketches.direct, "whole_image=True"),
        (sketches.direct, "staging=step"),
        (sketches.depthwise, "slides=False"),
        (sketches.attention, "packs_values=True"),
        (sketches.attention, "packs_values=False"),
        (sketches.attention, "attention mixed"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_each_structural_choice(draw, setting):
    labels = run_trials(draw, seeds_for(setting, 4), "sse2", setting)  # The same draws on every machine.
    assert any(setting in label for label in labels)
