"""The operators that choose elements or regions by what the data holds."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from tensorkiln.core.dtypes import I64
from tensorkiln.frontend.onnx.registry import register, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import selection
from tensorkiln.ops.composites.indexing import pick_along_axis
from tensorkiln.ops.composites.roi_align import roi_align
from tensorkiln.ops.primitives import suppression
from tensorkiln.ops.primitives.elementwise import cast, multiply
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reindex import move_axis, reshape
from tensorkiln.ops.primitives.sort import sort_order


@translates("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> Sequence[Value]:
    return top_k(x, x.graph.sizes(k), axis=axis)


@translates("TopK", 10, "The result is always sorted. NaN counts as the largest.")
def top_k(x: Value, k: Value, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> Sequence[Value]:
    axis = normalize_axis(axis, x.rank)
    order = sort_order(x, axis, x.graph.measure(reshape(cast(k, I64), ()), "k", x.shape[axis]), descending=largest)
    return pick_along_axis(x, order, axis), order


@translates("NonZero", 9)
def nonzero(x: Value) -> Value:
    return selection.nonzero(x)


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    return (reshape(x, (x.type.elements,)), 0) if axis is None else (x, normalize_axis(axis, x.rank))


@translates("Compress", 9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return selection.compress(*_along(x, axis), condition)


@translates("Unique", 11, f"With an axis, a slice has a fixed size of at most {selection.WIDEST_UNIQUE_SLICE}.")
def unique(x: Value, *, axis: int | None = None, sorted: bool = True) -> Sequence[Value]:
    return selection.unique(*_along(x, axis), ascending=sorted)


@translates("NonMaxSuppression", 10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Value:
    limit = reshape(max_output_boxes_per_class or boxes.graph.constant(0, I64), ())
    threshold = reshape(iou_threshold or boxes.graph.constant(0, boxes.dtype), ())
    floor = score_threshold and reshape(score_threshold, ())
    return suppression.non_max_suppression(boxes, scores, limit, threshold, floor, centered=center_point_box == 1)


@translates("RoiAlign", 16)
def align_regions(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    bins, half_pixel = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    image, regions = move_axis(x, 1, -1), multiply(rois, spatial_scale)
    pooled = roi_align(image, regions, batch_indices, bins, sampling_ratio, half_pixel, average=mode == "avg")
    return move_axis(pooled, -1, 1)


register("RoiAlign", partial(align_regions, coordinate_transformation_mode="output_half_pixel"), 10)
