"""Particular schedules: the corners that random ones seldom reach, and the shape of what comes out."""

import numpy as np

from kernel import algorithms
from kernel.algorithms import Example, doubled
from kernel.direct_calls import CompiledKernel
from kernel.random_schedules import M, N, assert_correct
from tensorkiln.core.dtypes import F32, I64
from tensorkiln.core.symbolic import at_most, index, lowest, symbol
from tensorkiln.kernel.algorithm import Reducer, Reduction, Scatter, Tensor, axes_of, compute, define
from tensorkiln.kernel.expr import Guard, case, walk
from tensorkiln.kernel.lowering import lower
from tensorkiln.kernel.schedule import Schedule, Tail
from tensorkiln.kernel.statements import Allocate, For, If, Prefetch, StartPrefetch, Store, statements_in


def scheduled(example):
    """A schedule, then the stages from the output back."""
    schedule = Schedule(example.output)
    return schedule, *reversed(schedule.stages)


def check(example, schedule):
    assert_correct(example, CompiledKernel(schedule))


def lowered(schedule, *kinds):
    return [s for s in statements_in(lower(schedule).functions[-1].body) if isinstance(s, kinds)]


def test_a_register_tile_has_one_shape_and_no_branches():
    example = algorithms.matmul(M, 12)
    s, out, total, _ = scheduled(example)
    tiles, row = s.split(s.loops(out)[0], 6)
    s.parallel(s.split(tiles, 4)[0])
    s.unroll(row)
    s.compute_at(total, s.loops(out)[1])
    row, column, k = s.loops(total)
    s.round_up(row)
    s.reorder(k, row, column)
    assert [allocation.buffer.size for allocation in lowered(s, Allocate)] == [6 * 19]
    assert not lowered(s, If)
    check(example, s)


def test_a_rounded_up_axis_with_nothing_to_compute_reads_nothing():
    example = algorithms.concatenation(M, N)
    s, out, _, _, first = scheduled(example)
    s.compute_at(first, s.split(s.loops(out)[1], 4)[0])
    s.round_up(s.loops(first)[1])
    check(example, s)


def test_a_producer_is_not_computed_for_elements_that_a_scatter_drops():
    example = algorithms.transposing(M, N)
    s, out, source = scheduled(example)
    s.compute_at(source, s.loops(out)[0])
    check(example, s)


def test_partial_totals_are_not_computed_for_elements_that_a_scatter_drops():
    x, (i, k) = Tensor("x", F32, (M, N)), axes_of((M + 1, N))
    out = define("out", (i,), Reduction(Reducer.SUM, (k,), x[i, k]), Scatter(i, (M - 1 - i,)))
    s = Schedule(out)
    s.vectorize(s.loops(out)[1], 4)
    check(Example(out, (x,), lambda x: x.sum(1), (M,)), s)


def test_a_producer_is_not_computed_for_an_option_that_is_not_chosen():
    x = Tensor("x", F32, (1, N))
    source = doubled(x)
    out = compute("out", (2, N), lambda i, j: case(i, [source[i, j], source[i - 1, j] + 1]))
    s = Schedule(out)
    s.compute_at(source, s.loops(out)[0])
    check(Example(out, (x,), lambda x: np.vstack([2 * x, 2 * x + 1])), s)


def test_an_estimated_region_stays_within_what_its_producer_stored():
    # Together, the reads cover the first 3 elements. One iteration's are too far apart to join.
    x = Tensor("x", F32, (1 << 20,))
    source = doubled(x)
    middle = compute("middle", x.shape, lambda i: source[i] + 1)
    out = compute("out", (1, 2), lambda _, i: middle[i] + middle[2 * i])
    s = Schedule(out)
    s.compute_at(source, s.loops(out)[0])
    s.compute_at(middle, s.loops(out)[1])
    assert [allocation.buffer.size for allocation in lowered(s, Allocate)] == [3, 3]
    assert CompiledKernel(s)({x: np.arange(1 << 20)}).tolist() == [[2, 8]]


def test_a_strided_read_in_an_empty_loop_needs_no_negative_region():
    example = algorithms.strided_sums(M, N)
    s, out, source = scheduled(example)
    s.compute_at(source, s.loops(out)[0])
    s.vectorize(s.loops(source)[1], 4, Tail.PEEL)
    assert lowest(lowered(s, Allocate)[0].buffer.size) == 0
    check(example, s)


def test_loops_of_axes_with_one_name_stay_apart():
    x, k = Tensor("x", F32, (8, 12)), index("i0", 12)
    out = compute("out", (8,), lambda i: Reduction(Reducer.SUM, (k,), x[i, k]))
    s = Schedule(out)
    for loop in s.loops(out):
        s.split(loop, 4)
    check(Example(out, (x,), lambda x: x.sum(1)), s)


def test_a_vector_wider_than_the_padding_is_not_read_whole():
    x = Tensor("x", I64, (N,), is_constant=True)
    s = Schedule(doubled(x))
    s.vectorize(s.loops(s.output)[0], 16, Tail.SHORTEN)
    check(Example(s.output, (x,), lambda x: 2 * x), s)


def test_the_unguarded_copy_does_not_wait_for_a_tail_to_exist():
    width = symbol("width", 1, 100)
    x = Tensor("x", F32, (M, width))
    s = Schedule(compute("out", (M, width), lambda i, j: algorithms.padded(x)[i, j + 1]))
    rows, columns = s.loops(s.output)
    s.split(columns, 4, Tail.PEEL)
    s.specialize(rows)
    choice = lowered(s, If)[0]
    assert [margin.symbols for margin in choice.margins] == [{lowered(s, For)[0].variable}]
    values = [store.value for store in statements_in(choice.then) if isinstance(store, Store)]
    assert values and not any(isinstance(node, Guard) for node in walk(*values))


def test_a_single_block_that_may_be_full_has_a_copy_of_constant_extent():
    x = Tensor("x", F32, (10,))
    s = Schedule(doubled(x))
    task = s.split(s.loops(s.output)[0], 4, Tail.SHORTEN)[1]
    s.split(task, 4, Tail.PEEL)
    assert 4 in [loop.extent for loop in lowered(s, For)]
    check(Example(s.output, (x,), lambda x: 2 * x), s)


def test_a_partitioned_pad_has_no_guards():
    example = algorithms.pooling(M, N)
    s, out, padded, _ = scheduled(example)
    s.compute_at(padded, s.loops(out)[0])
    s.partition(padded)
    assert not any(isinstance(node, Guard) for node in walk(*(store.value for store in lowered(s, Store))))
    assert all(at_most(0, loop.extent) for loop in lowered(s, For))
    check(example, s)


def test_a_prefetch_may_start_and_step_in_one_loop():
    example = algorithms.matmul(M, N)
    s, out, total, _ = scheduled(example)
    rows = s.loops(out)[0]
    s.compute_at(total, rows)
    s.prefetch(example.inputs[0], rows, rows, 64)
    assert [type(statement) for statement in lowered(s, StartPrefetch, Prefetch)] == [StartPrefetch, Prefetch]
    check(example, s)


def test_a_prefetch_of_what_the_loop_does_not_read_is_dropped():
    example = algorithms.matmul(M, N)
    s, out, *_ = scheduled(example)
    s.prefetch(example.inputs[1], *s.loops(out), 64)
    assert not lowered(s, StartPrefetch, Prefetch)
    check(example, s)
