"""Sliding windows, shifted vectors and shuffles, under guarded buffers."""

import random

import pytest

from kernel.algorithms import clamped_chain, clamped_lookups, edges, pixels, pooling, pyramid, stencils, upsampling
from kernel.random_schedules import M, N, assert_correct
from kernel.shared_library import PendingKernel, build_together
from property_tests import seeds
from tensorkiln.core.symbolic import highest
from tensorkiln.core.target import SSE2, host
from tensorkiln.kernel.lowering import lower
from tensorkiln.kernel.schedule import Schedule, ScheduleError, Tail
from tensorkiln.kernel.statements import Allocate, For, LoopKind, statements_in


def line_buffered(example, rng):
    """Strips of rows, perhaps in tiles, with most stages sliding down them and all in shifted vectors."""
    s = Schedule(example.output)
    rows, columns, *_ = s.loops(example.output)
    strips, rows = s.split(rows, rng.choice([3, 5, 64]), rng.choice([Tail.SHORTEN, Tail.PEEL]))
    if rng.random() < 0.3:
        tiles, columns = s.split(columns, rng.choice([11, 16]))
        s.reorder(tiles, rows)
    s.parallel(strips)
    for stage in reversed(s.stages):
        if stage is not example.output:
            if not stage.reducer and rng.random() < 0.2:
                continue
            s.compute_at(stage, rows)
            if rng.random() < 0.8:
                s.store_at(stage, strips)
            columns = s.loops(stage)[1]
        inner = s.axis_loops(stage)[2 : len(stage.axes)]
        if inner and rng.random() < 0.5:
            columns = s.fuse(columns, inner.pop())
        elif not stage.reducer and rng.random() < 0.3:
            columns, pair = s.split(columns, 2, Tail.PEEL)
            inner.insert(0, pair)
        s.unroll(*inner)
        _, lane = s.vectorize(columns, rng.choice([2, 4, 8, 16]), Tail.SHIFT)
        s.reorder(*(loop for loop in s.loops(stage) if loop is not lane), lane)
    return s


@pytest.mark.parametrize("seed", seeds(3))
def test_random_line_buffers(seed):
    rng, kernels = random.Random(seed), {}
    for algorithm in (clamped_chain, pyramid, pixels, edges, stencils, pooling, upsampling, clamped_lookups):
        example = algorithm(*(rng.choice([size, size, size, 21]) for size in (M, N)))
        kernels[algorithm.__name__] = example, PendingKernel(line_buffered(example, rng))
    build_together([kernel for _, kernel in kernels.values()], SSE2 if seed % 3 == 2 else host())
    for name, (example, kernel) in kernels.items():
        assert_correct(example, kernel, name)


def test_a_window_is_stored_outside_its_loop_and_folded():
    s = Schedule(clamped_chain(M, 16).output)
    *stages, out = s.stages
    for stage in stages:
        s.compute_at(stage, s.loops(out)[0])
        s.store_at(stage, None)
    (function,) = lower(s).functions
    before = list(statements_in(function.body))[:5]
    assert [highest(each.buffer.size) // 16 for each in before if isinstance(each, Allocate)] == [7, 4, 2]


def test_the_interior_has_no_boundary_conditions_and_moves_whole_vectors():
    s = Schedule(pixels(M, N).output)
    _, columns, channels = s.loops(s.output)
    s.unroll(channels)
    s.reorder(channels, s.vectorize(columns, 8, Tail.SHIFT)[1])
    kernel = PendingKernel(s)
    vectors = [x for x in statements_in(kernel.kernel.functions[0].body) if getattr(x, "kind", 0) == LoopKind.VECTOR]
    assert [(type(loop), loop.extent) for loop in vectors] == [(For, 8)] * 3
    assert kernel.functions[0].text.count("TK_STORE(") == 3 and "lane_" not in kernel.functions[0].text


def store_inside(s, first, rows, columns):
    s.compute_at(first, rows)
    s.store_at(first, columns)


def slide_in_parallel(s, first, rows, columns):
    s.parallel(rows)
    s.compute_at(first, rows)
    s.store_at(first, None)


def slide_both_ways(s, first, rows, columns):
    s.compute_at(first, s.fuse(rows, columns))
    s.store_at(first, None)


@pytest.mark.parametrize(
    ("moves", "reason"),
    [
        (store_inside, "stored at i1, so it must be computed at a loop inside that"),
        (slide_in_parallel, "cannot slide along i0, whose iterations run in parallel"),
        (slide_both_ways, "cannot slide along i0_i1, which moves it on both i0 and i1"),
    ],
)
def test_an_illegal_window_is_refused_with_the_reason(moves, reason):
    s = Schedule(clamped_chain(M, N).output)
    with pytest.raises(ScheduleError, match=reason):
        moves(s, s.stages[2], *s.loops(s.output))
        lower(s)
