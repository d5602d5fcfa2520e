"""Update definitions do what the same loops do in Python, under every schedule that is accepted."""

import itertools
import random
from contextlib import suppress

import numpy as np
import pytest

from kernel.shared_library import PendingKernel, build_together
from property_tests import seeds
from tensorkiln.core.dtypes import I32, I64
from tensorkiln.core.symbolic import index, maximum, symbol
from tensorkiln.kernel.algorithm import Tensor, axes_of, compute
from tensorkiln.kernel.expr import case, lookup
from tensorkiln.kernel.lowering import lower
from tensorkiln.kernel.printer import format_function
from tensorkiln.kernel.schedule import Schedule, ScheduleError, Tail
from tensorkiln.kernel.updates import add_update

M, N = symbol("m", 0, 100), symbol("n", 0, 100)
X, PLACES = Tensor("x", I32, (M, N)), Tensor("places", I64, (M, N))


def copy_of_x():
    return compute("state", X.shape, lambda *i: X[i])


def clamp(position, extent):
    return min(max(position, 0), extent - 1)


def summed_area():
    """Two updates, the second of which sees the result of the first, and a consumer of both."""
    state = copy_of_x()
    i, j = axes_of((maximum(M - 1, 0), N))
    add_update(state, (i, j), (i + 1, j), lambda present: present + state[i, j], [j])
    k, n = axes_of((M, maximum(N - 1, 0)))
    add_update(state, (k, n), (k, n + 1), lambda present: present + state[k, n], [k])
    return compute("out", X.shape, lambda *i: state[i] * 2), lambda x, _: 2 * x.cumsum(0).cumsum(1)


def histograms():
    """The places are out of range on both sides, and repeat."""
    state, (i, j) = copy_of_x(), axes_of(X.shape)
    weight = compute("weight", X.shape, lambda *i: X[i] + 1)
    add_update(state, (i, j), (i, PLACES[i, j]), lambda present: present * 3 + weight[i, j], [i])

    def meaning(x, places):
        result = x.copy()
        for i, j in np.ndindex(x.shape):
            at = i, clamp(places[i, j], x.shape[1])
            result[at] = result[at] * np.int32(3) + x[i, j] + np.int32(1)
        return result

    return state, meaning


def rows_moved_if_positive():
    """The condition reads an element that the axis inside it overwrites, and is not tested again."""
    state, (i, j) = copy_of_x(), axes_of(X.shape)
    add_update(state, (i, j), (PLACES[i, 0], j), lambda present: X[i, j] - present, [j], {i: state[i, 0] > 0})

    def meaning(x, places):
        result = x.copy()
        for i in range(len(x) if x.size else 0):
            if result[i, 0] > 0:
                row = clamp(places[i, 0], len(x))
                result[row] = x[i] - result[row]
        return result

    return state, meaning


def pointer_chase():
    """The target and the value both depend on what the step before wrote."""
    state = copy_of_x()
    i, j, part = axes_of((M, N, 2))
    followed = lookup("at", state[i, j], N, lambda at: state[i, at])
    add_update(state, (i, j, part), (i, state[i, 0]), lambda _: case(part, [followed + 1, followed - 2]), [i])

    def meaning(x, _):
        result = x.copy()
        for row, j, step in itertools.product(result, range(x.shape[1]), (1, -2)):
            row[clamp(row[0], len(row))] = row[clamp(row[j], len(row))] + step
        return result

    return state, meaning


ALGORITHMS = [summed_area, histograms, rows_moved_if_positive, pointer_chase]


def scheduled_at_random(output, rng):
    s = Schedule(output)
    for stage in s.stages:
        if stage not in s.placements and rng.random() < 0.5:
            s.compute_root(stage)
        moves = [
            lambda loops: s.split(rng.choice(loops), rng.choice((2, 3, 8)), rng.choice(list(Tail))),
            lambda loops: s.unroll(s.split(loops[-1], 2, rng.choice(list(Tail)))[1]),
            lambda loops: s.vectorize(loops[-1], rng.choice((4, 8)), rng.choice(list(Tail))),
            lambda loops: s.parallel(loops[0]),
        ]
        for move in moves:
            if rng.random() < 0.6:
                with suppress(ScheduleError):
                    move(s.loops(stage))
    return s


@pytest.mark.parametrize("seed", seeds(3))
def test_random_schedules(seed):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    problems = [algorithm() for algorithm in ALGORITHMS for _ in range(2)]
    kernels = [PendingKernel(scheduled_at_random(output, rng)) for output, _ in problems]
    build_together(kernels)
    for (output, meaning), kernel in zip(problems, kernels, strict=True):
        for m, n in (0, 3), (3, 0), (1, 1), (2, 8), (7, 17):
            x = data.integers(-3, n + 3, (m, n), np.int32)
            places = data.choice([*range(-2, max(m, n) + 2), -(2**63), 2**63 - 1], (m, n))
            with np.errstate(over="ignore"):
                expected = meaning(x, places)
            np.testing.assert_array_equal(kernel({X: x, PLACES: places}, {M: m, N: n}), expected, output.name)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_stage_takes_its_updates_into_its_readers_loop(axis):
    """Some of them keep to a row, and so are confined to it. The others must still see the whole stage."""
    problems, kernels = [algorithm() for algorithm in ALGORITHMS], []
    for output, _ in problems:
        s = Schedule(compute("read", X.shape, lambda *i, output=output: output[i]))
        (state,) = (stage for stage in s.stages if stage.updates)
        s.compute_at(state, s.split(s.loops(s.output)[axis], 3)[0])
        kernels.append(PendingKernel(s))
        assert len(lower(s).functions) == 1
    build_together(kernels)
    x, places = np.random.default_rng(0).integers(-3, 9, (2, 7, 8))
    for (_, meaning), kernel in zip(problems, kernels, strict=True):
        result = kernel({X: x.astype(np.int32), PLACES: places}, {M: 7, N: 8})
        np.testing.assert_array_equal(result, meaning(x.astype(np.int32), places))


def test_a_condition_and_a_target_are_decided_outside_the_vectors():
    state, _ = rows_moved_if_positive()
    s = Schedule(state)
    s.vectorize(s.loops(state.updates[0])[1], 8, Tail.SHORTEN)
    first, second = lower(s).functions
    assert first.buffers[-1] is second.buffers[-1]
    lines = format_function(second, "update").splitlines()[2:]
    assert [line.split()[0] for line in lines[:-1]] == ["for", "fetch", "if", "if", "fetch", "for", "vector(8)"]
    assert lines[4].strip() == "fetch state.update0.target0 in [0, m - 1] = places[n*state.update0.i0]"


@pytest.mark.parametrize(
    ("move", "reason"),
    [
        (lambda s, i, j: s.parallel(i), "ordered"),
        (lambda s, i, j: s.parallel(j), "inside an ordered axis or a condition"),
        (lambda s, i, j: s.vectorize(i, 8), "unless they are independent"),
        (lambda s, i, j: s.reorder(j, i), "reordered"),
        (lambda s, i, j: s.fuse(i, j), "fused"),
        (lambda s, i, j: s.rfactor(i), "factored"),
        (lambda s, i, j: s.specialize(i), "specialized"),
        (lambda s, i, j: s.compute_at(s.stages[0], i), "given a stage"),
        (lambda s, i, j: s.compute_at(s.stages[1], s.loops(s.output)[0]), "apart from its stage"),
    ],
)
def test_a_move_that_would_change_the_meaning_is_refused(move, reason):
    state, _ = rows_moved_if_positive()
    s = Schedule(compute("out", X.shape, lambda *i: state[i]))
    with pytest.raises(ScheduleError, match=reason):
        move(s, *s.loops(state.updates[0]))


def test_an_update_that_has_no_meaning_is_refused():
    state, i, j = copy_of_x(), index("i", M), index("j", N)
    derived = compute("derived", X.shape, lambda *i: state[i] + 1)
    with pytest.raises(TypeError, match="computed from it"):
        add_update(state, (i, j), (i, j), lambda _: derived[i, j])
    with pytest.raises(TypeError, match="no axis inside"):
        add_update(state, (i, j), (i, j), lambda present: present, conditions={i: X[i, j] > 0})
    with pytest.raises(TypeError, match="updated with i64"):
        add_update(state, (i, j), (i, j), lambda _: PLACES[i, j])
