"""Non-maximum suppression: going down the scores, keep each box that overlaps no kept box too much."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import BOOL, I32, I64, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, index, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, axes_of, compute, greater, lesser
from tensorkiln.kernel.expr import Expr, Index, constant, select
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import pick, pick_along_axis
from tensorkiln.ops.composites.selection import coordinates_of, count_true, flat_nonzero, true_positions
from tensorkiln.ops.composites.shaping import split, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, with_shape
from tensorkiln.ops.primitives.sort import sort_order
from tensorkiln.ops.primitives.stepwise import Stepwise

_DROPPED = -1


@dataclass(frozen=True)
class Suppress(Stepwise):
    """For each box of a row, how many kept boxes come before it, or -1 if it is dropped.

    It takes boxes `[..., 4, n]`, best first, each as its low corner and then its high one; which of them are eligible,
    `[..., n]`; the greatest intersection over union that is tolerated; and the most boxes to keep in a row.
    A box that comes after the last to be kept, and is not dropped, has that limit for its number.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        boxes, eligible, threshold, limit = operands
        if not boxes.dtype.is_float or (eligible.dtype, threshold.dtype, limit.dtype) != (BOOL, boxes.dtype, I64):
            raise ModelError(f"cannot suppress boxes {boxes} with a threshold {threshold} and a limit {limit}")
        return TensorType(I32, eligible.shape)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        boxes, eligible, threshold, limit = operands
        numbers = np.where(eligible, 0, _DROPPED)
        for row in np.ndindex(numbers.shape[:-1]):
            low, high, number = boxes[row][:2], boxes[row][2:], numbers[row]
            areas = (high - low).prod(0)
            for box in range(len(number)):
                if 0 <= number[box] < limit:
                    sides = np.minimum(high, high[:, box, None]) - np.maximum(low, low[:, box, None])
                    shared = np.maximum(sides, 0).prod(0)
                    dropped = (number < 0) | (shared / (areas[box] + areas - shared) > threshold)
                    number[box + 1 :] = np.where(dropped, _DROPPED, number + 1)[box + 1 :]
        return numbers

    def operations(self, *shapes: Shape) -> Size:
        """At least: what a kept box costs depends on the data."""
        return product(shapes[0])

    def algorithm(self, *operands: Tensor) -> Stage:
        boxes, eligible, threshold, limit = operands
        *outer, length = eligible.shape
        numbers = compute("numbers", eligible.shape, lambda *i: select(eligible[i], constant(I32, 0), _DROPPED))
        row, kept, other = axes_of(outer), index("kept", length), index("other", length)
        a, b = ([boxes[*row, side, box] for side in range(4)] for box in (kept, other))
        zero = constant(boxes.dtype, 0)
        height, width = (greater(lesser(a[n + 2], b[n + 2]) - greater(a[n], b[n]), zero) for n in range(2))
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - height * width

        def renumbered(number: Expr) -> Expr:
            is_dropped = (number < 0) | (height * width / union > threshold[()])
            is_later = Index(other).cast(I32) > Index(kept).cast(I32)
            return select(is_later, select(is_dropped, _DROPPED, number + 1), number)

        is_kept = (numbers[*row, kept] >= 0) & (numbers[*row, kept].cast(I64) < limit[()])
        add_update(numbers, (*row, kept, other), (*row, other), renumbered, (*row, other), {kept: is_kept})
        return numbers


def _corners(boxes: Value, centered: bool) -> Value:
    first, second = split(boxes, 2, (2, 2))
    if centered:
        half = ew.multiply(second, 0.5)
        return concat([ew.subtract(first, half), ew.add(first, half)], 2)
    return concat([ew.minimum(first, second), ew.maximum(first, second)], 2)


def _candidates(scores: Value, floor: Value | None) -> tuple[Value, Value]:
    """The boxes of each row from the best down, and which of those entries are real."""
    graph = scores.graph
    if floor is None:
        return sort_order(scores, 2, descending=True), full(graph.constant(True), scores.shape)
    # Few boxes pass in practice, so it pays to sort and to compare only as many as the fullest row has.
    passes = ew.less(floor, scores)
    counts = count_true(passes)
    most = graph.measure(ew.maximum(reduce(Reducer.MAX, counts, [0, 1]), 0), "candidates", scores.shape[2])
    passing, is_real = true_positions(passes, most), ew.less(positions(graph, most, 2, 3), counts)
    order = sort_order(ew.where(is_real, pick_along_axis(scores, passing, 2), -np.inf), 2, descending=True)
    return pick_along_axis(passing, order, 2), is_real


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

    order, eligible = _candidates(scores, floor)
    ranked = pick(_corners(boxes, centered), [positions(graph, scores.shape[0], 0, 3), order])
    numbers = ew.cast(graph.add(Suppress(), move_axis(ranked, 3, 2), eligible, threshold, limit), I64)
    kept = flat_nonzero(ew.bit_and(ew.less_equal(0, numbers), ew.less(numbers, limit)), "boxes")
    image, category, rank = coordinates_of(kept, order.shape)
    return concat([unsqueeze(column, [1]) for column in (image, category, pick(order, [image, category, rank]))], 1)
