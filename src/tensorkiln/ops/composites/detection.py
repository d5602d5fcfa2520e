"""Choosing boxes, with results of a fixed length. A box is `[top, left, bottom, right]`. Unused entries are zero."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import F32, I64
from tensorkiln.core.symbolic import Size, minimum
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.indexing import pick, pick_along_axis
from tensorkiln.ops.composites.shaping import pad_or_crop, split, unsqueeze, unstack
from tensorkiln.ops.composites.statistics import position_of
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.control import Pass, loop
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_to, reshape, transpose, with_shape
from tensorkiln.ops.primitives.sort import sort_order
from tensorkiln.ops.primitives.suppression import non_max_suppression


class Detections(NamedTuple):
    boxes: Value
    classes: Value
    scores: Value
    number: Size


def decoded_boxes(offsets: Value, anchors: Value, scales: Sequence[float]) -> Value:
    """Both are `[n, 4]`: a centre and then a size. The offsets are relative, scaled, and logarithms for the size."""
    shift, growth = split(ew.divide(offsets, offsets.graph.constant(scales, F32)), 1, (2, 2))
    center, size = split(anchors, 1, (2, 2))
    center, half = ew.add(ew.multiply(shift, size), center), ew.multiply(ew.multiply(ew.exp(growth), size), 0.5)
    return concat([ew.subtract(center, half), ew.add(center, half)], 1)


def _survivors(boxes: Value, scores: Value, limit: int, overlap: float, least: float) -> list[Value]:
    """The class and the box of each, from scores `[n, classes]`. A score may equal `least`."""
    graph, floor = boxes.graph, np.nextafter(np.float32(least), np.float32(-np.inf))
    settings = graph.constant(limit, I64), graph.constant(overlap, F32), graph.constant(floor, F32)
    rows = non_max_suppression(unsqueeze(boxes, [0]), unsqueeze(transpose(scores, (1, 0)), [0]), *settings, False)
    return unstack(rows, 1, 3)[1:]


def _filled_up(x: Value, length: int) -> Value:
    return pad_or_crop(x, [(0, length - x.shape[0]), *[(0, 0)] * (x.rank - 1)])


def best_of_each_class(boxes: Value, scores: Value, most: int, each: int, overlap: float, least: float) -> Detections:
    """Each class suppresses only its own boxes, and keeps at most `each`."""
    classes, chosen = _survivors(boxes, scores, min(each, most), overlap, least)
    kept, count = pick(scores, [chosen, classes]), minimum(chosen.shape[0], most)
    order = sort_order(kept, 0, count, descending=True)
    results = pick(boxes, [pick(chosen, [order])]), pick(classes, [order]), pick(kept, [order])
    found, labels, confidences = (_filled_up(x, most) for x in results)
    return Detections(found, labels, confidences, count)


def best_of_any_class(boxes: Value, scores: Value, most: int, labels: int, overlap: float, least: float) -> Detections:
    """A box competes with its best score, and is then listed once for each of its `labels` best classes."""
    _, chosen = _survivors(boxes, reduce(Reducer.MAX, scores, [1]), most, overlap, least)
    rows, count = pick(scores, [chosen]), minimum(chosen.shape[0], most)
    classes = sort_order(rows, 1, minimum(labels, scores.shape[1]), descending=True)
    repeated = broadcast_to(unsqueeze(pick(boxes, [chosen]), [1]), (*classes.shape, 4))

    def listed(x: Value) -> Value:
        whole = pad_or_crop(x, [(0, most - x.shape[0]), (0, labels - x.shape[1]), *[(0, 0)] * (x.rank - 2)])
        return reshape(whole, (most * labels, *x.shape[2:]))

    return Detections(listed(repeated), listed(classes), listed(pick_along_axis(rows, classes, 1)), count)


def soft_suppression(
    boxes: Value, scores: Value, most: Size, overlap: Value, least: Value, sigma: Value
) -> list[Value]:
    """The chosen boxes' positions, their scores when they were chosen, and their number.

    Each choice drops the boxes that overlap it by at least `overlap`. With a positive `sigma`, it also lowers the
    others' scores, by a Gaussian of their overlap. A score must be above `least`.
    """
    first, second = split(boxes, 1, (2, 2))
    lows, highs = ew.minimum(first, second), ew.maximum(first, second)
    decay = ew.where(ew.less(0, sigma), ew.divide(-0.5, sigma), 0)

    def area(low: Value, high: Value) -> Value:
        return ew.multiply(*unstack(ew.maximum(ew.subtract(high, low), 0), 1, 2))

    def choose(number: Value, state: Sequence[Value]) -> Pass:
        graph, (remaining,) = number.graph, state
        low, high, best = graph.adopt(lows), graph.adopt(highs), position_of(Reducer.MAX, remaining, 0)
        shared = area(ew.maximum(low, pick(low, [best])), ew.minimum(high, pick(high, [best])))
        union = ew.subtract(ew.add(area(low, high), pick(area(low, high), [best])), shared)
        ratio = ew.where(ew.less(0, shared), ew.divide(shared, union), 0)
        is_dropped = ew.bit_or(
            ew.less_equal(graph.adopt(overlap), ratio), ew.equal(positions(graph, low.shape[0]), best)
        )
        lowered = ew.multiply(remaining, ew.exp(ew.multiply(ew.multiply(graph.adopt(decay), ratio), ratio)))
        stays = ew.bit_and(ew.bit_not(is_dropped), ew.less(graph.adopt(least), lowered))
        return Pass([ew.where(stays, lowered, -math.inf)], [reshape(x, ()) for x in (best, pick(remaining, [best]))])

    scores = with_shape(scores, boxes.shape[:1], f"the scores {scores.type} do not fit the boxes {boxes.type}")
    _, chosen, kept = loop(
        boxes.graph, [ew.where(ew.less(least, scores), scores, -math.inf)], choose, boxes.graph.sizes(most)
    )
    is_real = ew.less(least, kept)
    count = reshape(reduce(Reducer.SUM, ew.cast(is_real, I64), [0]), ())
    return [ew.where(is_real, chosen, 0), ew.where(is_real, kept, 0), count]
