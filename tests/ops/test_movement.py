"""Slices, pads, gathers and reshapes on symbolic axes, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from models import assert_agrees, i64, load, normal, one_node, parse
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.frontend.source import import_model

HUGE = 2**63 - 1


def rows(*lengths, name="x0"):
    return [{name: normal(length, 2)} for length in lengths]


@pytest.mark.parametrize(("start", "step"), list(itertools.product([-HUGE, -4, -1, 0, 2, HUGE], [-2, -1, 1, 3])))
def test_slice(start, step):
    for stop in (-HUGE, -3, 0, 4, HUGE - 1):
        bounds = [i64([value]) for value in (start, stop, 0, step)]
        assert_agrees(*one_node("Slice", [normal(5, 2)], bounds))
        assert_agrees(one_node("Slice", [normal(5, 2)], bounds, symbolic={0})[0], *rows(0, 1, 3, 8))


def test_a_slice_bound_whose_sign_depends_on_the_size():
    model = parse(
        """(float[n,2] x0) => (float[?,2] y) {
            n = Shape<end=1>(x0)
            start = Sub(n, four)
            y = Slice(x0, start, n)
        }""",
        four=i64([4]),
    )
    assert_agrees(model, *rows(1, 3, 4, 7))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [[2, 0, 1, 1], [-1, 1, 2, 0], [0, 0, -2, 0]])
def test_pad(mode, pads):
    assert_agrees(one_node("Pad", [normal(5, 2)], [i64(pads)], symbolic={0}, mode=mode)[0], *rows(4, 7))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_longer_than_the_axis(mode):
    run = load(one_node("Pad", [normal(5, 2)], [i64([7, 0, 5, 0])], symbolic={0}, mode=mode)[0])
    for feed in rows(1, 2, 3):
        np.testing.assert_array_equal(run(feed)["y0"], np.pad(feed["x0"], [(7, 5), (0, 0)], mode))


@pytest.mark.parametrize(
    ("indices", "is_map"),
    [(-1, True), ([2], True), ([[0, 1], [2, 3]], True), ([-1, -3], True), ([3, 0, 1], False), ([-1, 0, 1], False)],
)
def test_gather_by_constants(indices, is_map):
    model, _ = one_node("Gather", [normal(4, 2)], [i64(indices)], symbolic={0})
    assert_agrees(model, *rows(4, 9))
    graph = import_model(model)
    assert (graph.outputs["y0"].op.name, graph.checks) == ("reindex" if is_map else "gather", [])
    with pytest.raises(InputError, match="out of range"):
        load(model)(*rows(0))


@pytest.mark.parametrize(
    ("op_type", "good", "bad"),
    [
        ("Gather", [-3, 2], [0, 3]),
        ("Gather", [-3, 2], [-4, 0]),
        ("Gather", [-3, 2], [0, -HUGE - 1]),
        ("GatherElements", [[2, -3]], [[3, 0]]),
        ("GatherND", [[-3, 1]], [[0, 2]]),
    ],
)
def test_an_index_out_of_range_fails_the_run(op_type, good, bad):
    model, feed = one_node(op_type, [normal(3, 2), i64(good)], symbolic={0})
    assert_agrees(model, feed)
    with pytest.raises(RunError, match="y0: an index is out of range"):
        load(model)(feed | {"x1": i64(bad)})


def test_a_causal_mask_from_the_sizes():
    model = parse(
        """(float[n,2] x0) => (float[n,n] y, float[n,n] z, float[?,4] tiled) {
            shape = Shape(x0)
            n = Gather(shape, zero)
            at = Range(zero, n, one)
            column = Unsqueeze(at, last)
            allowed = LessOrEqual(at, column)
            y = Cast<to=1>(allowed)
            square = Shape(y)
            ones = ConstantOfShape<value=float[1] {1}>(square)
            z = Trilu<upper=0>(ones)
            tiled = Tile(x0, shape)
        }""",
        zero=i64(0),
        one=i64(1),
        last=i64([-1]),
    )
    assert_agrees(model, *rows(1, 2, 5))


def test_sizes_that_do_not_divide_are_refused_before_the_run():
    model, _ = one_node("Reshape", [normal(3, 2)], [i64([-1, 6])], symbolic={0})
    assert_agrees(model, *rows(3, 9))
    with pytest.raises(InputError, match="cannot reshape"):
        load(model)(*rows(4))


def test_an_uneven_split():
    assert_agrees(one_node("Split", [normal(7, 2)], outputs=3, symbolic={0}, num_outputs=3)[0], *rows(5, 6, 7))


def test_squeeze_without_axes_cannot_change_the_rank_at_run_time():
    model, feed = one_node("Squeeze", [normal(3, 1)], symbolic={0})
    assert_agrees(model, feed)
    with pytest.raises(InputError, match="not to be 1"):
        load(model)({"x0": normal(1, 1)})


def test_what_onnx_runtime_lets_pass():
    assert_agrees(*one_node("Slice", [normal(5)], [i64([3]), i64([2**63 - 1]), i64([0]), i64([-1])]))
    assert_agrees(*one_node("Concat", [normal(2, 3)], [normal(0, 0)], symbolic={0}, axis=1))
