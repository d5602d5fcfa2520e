"""Non-maximum suppression: going down the scores, keep each box that overlaps no kept box too much."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.algorithms import sorting
from tensorkiln.core.dtypes import I32, I64, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, ceil_div, index, minimum, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, axes_of, compute, greater, lesser
from tensorkiln.kernel.expr import Expr, Index, case, constant, equal, guard, select
from tensorkiln.kernel.updates import add_update, uninitialized
from tensorkiln.ops.composites.indexing import pick
from tensorkiln.ops.composites.selection import coordinates_of, count_true, flat_nonzero
from tensorkiln.ops.composites.shaping import split, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import with_shape
from tensorkiln.ops.primitives.sort import sort_keys
from tensorkiln.ops.primitives.stepwise import RowByRow

_NONE = -1
_BLOCK = 256
"""Boxes that are judged together. The search stops at the end of the block in which enough have been kept."""


@dataclass(frozen=True)
class Suppress(RowByRow):
    """The first `most` boxes that are kept for each image and class, and then -1 for each that is missing.

    It takes boxes `[images, n, 4]`, each as its low corner and then its high one; their keys `[images, classes, n]`,
    where the lowest is the best, and the greatest of the type rules a box out; and the greatest intersection over union
    that is tolerated.
    """

    most: Size
    candidates: Size
    """No more boxes than this are left in for any image and class."""

    @property
    def sizes(self) -> Shape:
        return self.most, self.candidates

    def infer(self, *operands: TensorType) -> TensorType:
        boxes, keys, threshold = operands
        if not boxes.dtype.is_float or threshold.dtype != boxes.dtype:
            raise ModelError(f"cannot suppress boxes {boxes} with a threshold {threshold}")
        return TensorType(I64, (*keys.shape[:-1], self.most))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        boxes, keys, threshold = operands
        kept = np.full((*keys.shape[:-1], dimensions.size(self.most)), _NONE)
        for row in np.ndindex(keys.shape[:-1]):
            low, high = np.split(boxes[row[0]], 2, 1)
            areas, left = (high - low).prod(1), np.argsort(keys[row], kind="stable")
            left = left[keys[row][left] < np.iinfo(keys.dtype).max]
            for place in range(kept.shape[-1]):
                if not left.size:
                    break
                kept[row][place], best, left = left[0], left[0], left[1:]
                shared = np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0).prod(1)
                left = left[~(shared / (areas[best] + areas[left] - shared) > threshold)]
        return kept

    def operations(self, *shapes: Shape) -> Size:
        """At least: what a kept box costs depends on the data."""
        return product(shapes[1])

    def row_axes(self, *operands: Tensor) -> int:
        return 2

    def algorithm(self, *operands: Tensor) -> Stage:
        """The best few boxes are usually enough to reach the limit. Only if they are not are all of them sorted."""
        boxes, keys, threshold = operands
        keys, (worst, best) = sorting.widened(keys), (each.identity(keys.dtype) for each in (Reducer.MIN, Reducer.MAX))
        few = sorting.threshold_for(keys, 2 * self.most, self.candidates)
        first = self._among(boxes, keys, few, threshold)

        def is_enough(row: Shape) -> Expr:
            return equal(few[row], worst) | guard([self.most - 1], first[*row, self.most - 1] > _NONE, True)

        rest = compute("all", keys.shape[:-1], lambda *row: select(is_enough(row), best, worst))
        second = self._among(boxes, keys, rest, threshold)
        return compute("boxes", first.shape, lambda *i: greater(first[i], second[i]))

    def _among(self, boxes: Tensor, keys: Tensor, bound: Tensor, threshold: Tensor) -> Stage:
        """The result for the boxes whose keys are below the bound. That for a higher one starts in the same way."""
        *outer, length = keys.shape
        candidates, origin = sorting.passing(keys, bound, ties=0)
        order, row = sorting.by_digits(candidates), axes_of(outer)
        rank, fetched = candidates.positions(row)
        number, side, box = origin(row, order(row, rank)), index("side", 4), index("box", length)
        ranked = uninitialized("ranked", boxes.dtype, (*outer, 4, length))
        corners = case(side, [boxes[row[0], box, n] for n in range(4)])
        add_update(
            ranked, (*row, rank, side), (*row, side, rank), lambda _: corners, row, None, fetched | {box: number}
        )

        mark = self._marks(ranked, candidates, threshold[()])[*row, rank]
        kept = compute("kept", (*outer, self.most), lambda *_: constant(I64, _NONE))
        is_kept = self._is_kept(mark) & ((mark > 0) | equal(Index(rank), 0))
        add_update(kept, (*row, rank), (*row, mark >> 1), lambda _: number.cast(I64), row, {rank: is_kept}, fetched)
        return kept

    def _is_kept(self, mark: Expr) -> Expr:
        return equal(mark & 1, 0) & ((mark >> 1).cast(I64) < Index(self.most))

    def _marks(self, ranked: Stage, candidates: sorting.Entries, threshold: Expr) -> Stage:
        """For each box, twice the number that are kept before it, plus one if it is dropped.

        Zero, but for the best box, means that the search stopped before it.
        """
        *outer, _, length = ranked.shape
        row, marks = axes_of(outer), uninitialized("marks", I32, (*outer, length))
        rank, fetched = candidates.positions(row)
        add_update(marks, (*row, rank), (*row, rank), lambda _: constant(I32, 0), (*row, rank), fetched=fetched)

        (count,) = fetched
        block, width = index("block", ceil_div(count, _BLOCK)), index("width", _BLOCK + 1)
        end = index("end", length + 1)
        start, earlier, within = block * _BLOCK, index("earlier", end), index("within", width)
        a, b = ([ranked[*row, side, box] for side in range(4)] for box in (earlier, start + within))
        zero = constant(ranked.dtype, 0)
        high, wide = (greater(lesser(a[n + 2], b[n + 2]) - greater(a[n], b[n]), zero) for n in range(2))
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - high * wide

        def marked(mark: Expr) -> Expr:
            is_later = Index(within).cast(I32) > Index(earlier - start).cast(I32)
            return select(is_later, (mark + 2) | (high * wide / union > threshold).cast(I32), mark)

        last = marks[*row, start - 1]
        goes_on = guard([block - 1], (last > 0) & self._is_kept(last & -2), True)
        add_update(
            marks,
            (*row, block, earlier, within),
            (*row, start + within),
            marked,
            (*row, within),
            {block: goes_on, earlier: self._is_kept(marks[*row, earlier])},
            fetched | {width: Index(count - start), end: Index(start + width)},
        )
        return marks


def _corners(boxes: Value, centered: bool) -> Value:
    first, second = split(boxes, 2, (2, 2))
    if centered:
        half = ew.multiply(second, 0.5)
        return concat([ew.subtract(first, half), ew.add(first, half)], 2)
    return concat([ew.minimum(first, second), ew.maximum(first, second)], 2)


def non_max_suppression(
    boxes: Value, scores: Value, limit: Value, threshold: Value, floor: Value | None, centered: bool
) -> Value:
    """A row `[image, class, box]` for each kept box, from boxes `[images, n, 4]` and scores `[images, classes, n]`.

    A box is two opposite corners, or if `centered` its centre and its size. Its score must be above `floor`.
    """
    graph, message = boxes.graph, f"the boxes {boxes.type} do not fit the scores {scores.type}"
    if (boxes.rank, scores.rank) != (3, 3) or not scores.dtype.is_float:
        raise ModelError(message)
    boxes = with_shape(boxes, (scores.shape[0], scores.shape[2], 4), message)
    is_valid = ew.bit_and(ew.less_equal(0, threshold), ew.less_equal(threshold, 1))
    graph.add_check(is_valid, "the threshold for the overlap must be from 0 to 1")

    keys, candidates = ew.bit_not(sort_keys(scores)), scores.shape[2]
    most = graph.measure(ew.minimum(ew.maximum(limit, 0), graph.sizes(candidates)), "kept", candidates)
    if floor is not None:
        keys = ew.where(ew.less(floor, scores), keys, keys.dtype.limits[1])
        # Few boxes pass in practice, and exporters often leave the limit out by making it huge.
        fullest = reduce(Reducer.MAX, count_true(ew.less(floor, scores)), [0, 1])
        candidates = graph.measure(ew.maximum(fullest, 0), "candidates", candidates)
    op = Suppress(minimum(most, candidates), candidates)
    kept = graph.add(op, _corners(boxes, centered), keys, threshold)
    image, category, rank = coordinates_of(flat_nonzero(ew.less(_NONE, kept), "boxes"), kept.shape)
    return concat([unsqueeze(column, [1]) for column in (image, category, pick(kept, [image, category, rank]))], 1)
