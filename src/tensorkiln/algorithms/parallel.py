"""Scans and sorts for a GPU, in levels. Within a level every element is independent, and so gets a thread.

The levels are those that the longest possible row needs. One that a shorter row does not need has no elements at
those sizes, and is not launched.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import I32, I64, U32
from tensorkiln.core.symbolic import Shape, Size, ceil_div, highest, index, maximum, minimum
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, axes_of, compute, lesser
from tensorkiln.kernel.expr import Expr, Index, case, constant, equal, guard, lookup, select
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.primitives.elementwise import read_broadcast

_SCAN_BLOCKS = (32, 32, 32)
"""The elements in a block, at each level but the last. A warp's threads then read the same lines of memory."""
_MERGED_RUNS = (256, 16, 16, 16)
"""How many runs each level but the last joins. A run of one takes one comparison, and a longer one a search."""


def _longest(length: Size) -> int:
    """A product of dimensions has a far larger bound than any tensor on a GPU has elements."""
    return min(highest(length), LARGEST_DIMENSION)


def replaced(position: Shape, axis: int, at: Size) -> Shape:
    return (*position[:axis], at, *position[axis + 1 :])


def running_totals(reducer: Reducer, terms: Tensor, axis: int, segments: Tensor | None = None, level: int = 0) -> Stage:
    """An element's total within its block, combined with a running total of the earlier blocks' totals.

    `segments` broadcast to the terms, and are sorted along the axis. The total starts afresh wherever they change.
    """
    length, identity = terms.shape[axis], reducer.identity(terms.dtype)
    width = _SCAN_BLOCKS[level] if level < len(_SCAN_BLOCKS) else _longest(length)
    is_one_block = _longest(length) <= width

    def start(position: Shape) -> Size:
        return 0 if is_one_block else position[axis] // width * width

    def in_segment(position: Shape, at: Size, term: Expr) -> Expr:
        if segments is None:
            return term
        own, other = (read_broadcast(segments, each) for each in (position, replaced(position, axis, at)))
        return select(equal(own, other), term, identity)

    def within_block(*i: Size) -> Reduction:
        step = index("step", length if is_one_block else width)
        at = start(i) + step
        return Reduction(
            reducer, (step,), guard([i[axis] - at], in_segment(i, at, terms[replaced(i, axis, at)]), identity)
        )

    partial = compute("partial", terms.shape, within_block)
    if is_one_block:
        return partial

    def block_ends(x: Tensor) -> Stage:
        """Of the blocks that another follows."""
        shape = replaced(x.shape, axis, maximum(length - 1, 0) // width)
        return compute("ends", shape, lambda *i: x[replaced(i, axis, (i[axis] + 1) * width - 1)])

    carried = running_totals(reducer, block_ends(partial), axis, segments and block_ends(segments), level + 1)

    def total(*i: Size) -> Expr:
        earlier = in_segment(i, start(i) - 1, carried[replaced(i, axis, i[axis] // width - 1)])
        return guard([i[axis] - width], reducer.combine(earlier, partial[i]), partial[i])

    return compute("running", terms.shape, total)


class Field(IntEnum):
    """The axis before the last, in the result of a sort."""

    KEY = 0
    ORIGIN = 1


@dataclass(frozen=True)
class _Runs:
    """Rows that consist of sorted runs, of which the last may be short."""

    entries: Stage
    span: int
    """How many of the original keys a run stands for."""
    width: int
    """How many of those it keeps."""
    length: Size


def sorted_rows(keys: Tensor, count: Size) -> Stage:
    """The `count` lowest integer keys of each row, in a stable order, and where each was.

    It is a merge sort of many ways. An entry's place is the number of entries that precede it, in all the runs that
    are merged, so no entry waits for another.
    """
    *outer, length = keys.shape
    dtype = I64 if keys.dtype in (U32, I64) else I32

    def unsorted(*i: Size) -> Expr:
        return case(i[-2], [keys[*i[:-2], i[-1]].cast(dtype), Index(i[-1]).cast(dtype)])

    levels = [_Runs(compute("unsorted", (*outer, len(Field), length), unsorted), 1, 1, length)]
    for ways in (*_MERGED_RUNS, None):
        if (span := levels[-1].span) < _longest(length):
            levels.append(_merged(levels[-1], ways or -(-_longest(length) // span), length, max(_longest(count), 1)))

    def lowest(*i: Size) -> Expr:
        entry = levels[-1].entries[i]
        for runs in reversed(levels[:-1]):
            entry = guard([runs.span - length], runs.entries[i], entry)
        return entry

    return compute("sorted", (*outer, len(Field), count), lowest)


def _merged(runs: _Runs, ways: int, key_count: Size, most_kept: int) -> _Runs:
    *outer, _, _ = runs.entries.shape
    is_needed = minimum(maximum(key_count - runs.span, 0), 1)
    span, joined = runs.span * ways, runs.width * ways
    width, is_last = min(span, most_kept), _longest(key_count) <= span

    def group(at: Size) -> Size:
        return 0 if is_last else at // joined

    def preceding(*i: Size) -> Reduction:
        run = index("run", minimum(ways, ceil_div(runs.length, runs.width)))
        count = _count_before(runs, i[:-1], i[-1], group(i[-1]) * joined + run * runs.width)
        return Reduction(Reducer.SUM, (run,), count.cast(I32))

    ranks = compute("ranks", (*outer, runs.length * is_needed), preceding)
    length = key_count if width == span else key_count // span * width + minimum(key_count % span, width)
    entries = compute("merged", (*outer, len(Field), length * is_needed), lambda *_: constant(runs.entries.dtype, 0))
    *row, field, at = axes = axes_of((*outer, len(Field), runs.length * is_needed))
    rank = ranks[*row, at].cast(I64)
    place, kept = Index(group(at) * width) + rank, {at: rank < width} if width < joined else {}
    add_update(entries, axes, (*row, field, place), lambda _: runs.entries[axes], axes, kept)
    return _Runs(entries, span, width, length)


def _count_before(runs: _Runs, row: Shape, own: Size, start: Size) -> Expr:
    """How many entries of the run at `start` precede one entry, by a binary search with no branches."""

    def key(at: Size) -> Expr:
        return runs.entries[*row, Field.KEY.value, at]

    def precedes(other: Expr, position: Expr) -> Expr:
        return select(position < Index(own), other <= key(own), other < key(own))

    count: Expr = constant(I64, 0)
    if runs.width == 1:
        return guard([runs.length - 1 - start], precedes(key(start), Index(start)).cast(I64), count)
    size = lesser(Index(runs.length - start), constant(I64, runs.width))
    for bit in reversed(range(runs.width.bit_length())):
        more = count + (1 << bit)
        last = Index(start - 1) + more
        count = select((more <= size) & precedes(lookup("probe", last, runs.length, key), last), more, count)
    return count
