"""Non-maximum suppression, and the post-processing of single-shot detectors."""

from collections.abc import Sequence

from tensorkiln.core.dtypes import F32, I32
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size
from tensorkiln.frontend.tflite.operators.layers import require_rank
from tensorkiln.frontend.tflite.reader import flexible_options
from tensorkiln.frontend.tflite.registry import translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import detection
from tensorkiln.ops.composites.shaping import pad_or_crop, squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import reshape, slice_axis

_USUAL_DETECTIONS_PER_CLASS = 100


@translates("NON_MAX_SUPPRESSION_V5")
def soft_suppression(
    boxes: Value, scores: Value, most: Size, overlap: Value, least: Value, sigma: Value
) -> Sequence[Value]:
    require_rank(2, boxes)
    chosen, kept, count = detection.soft_suppression(
        boxes, scores, most, *(reshape(x, ()) for x in (overlap, least, sigma))
    )
    return ew.cast(chosen, I32), kept, ew.cast(count, I32)


@translates("NON_MAX_SUPPRESSION_V4")
def suppression(boxes: Value, scores: Value, most: Size, overlap: Value, least: Value) -> Sequence[Value]:
    return soft_suppression(boxes, scores, most, overlap, least, boxes.graph.constant(0, F32))[::2]


@translates("TFLite_Detection_PostProcess", custom=True, limits="One image. The unused detections are zeros.")
def post_process(offsets: Value, scores: Value, anchors: Value, *, custom_options: bytes) -> Sequence[Value]:
    require_rank(3, offsets, scores)
    require_rank(2, anchors)
    options = flexible_options(custom_options)

    def number(name: str, default: float | None = None) -> float:
        if not isinstance(setting := options.get(name, default), int | float):
            raise ModelError(f"its option {name!r} must be a number")
        return setting

    most, classes, labels = (
        int(number(name)) for name in ("max_detections", "num_classes", "max_classes_per_detection")
    )
    if min(most, classes, labels) < 1:
        raise ModelError("its numbers of detections and classes must be positive")
    scores.graph.require(scores.shape[2] - classes, f"the scores {scores.type} do not have {classes} classes")
    # Key points may follow the box, and a class for the background may come first.
    offsets = pad_or_crop(squeeze(offsets, [0]), [(0, 0), (0, 4 - offsets.shape[2])])
    scores = slice_axis(squeeze(scores, [0]), 1, scores.shape[2] - classes, classes)
    boxes = detection.decoded_boxes(offsets, anchors, [number(f"{letter}_scale") for letter in "yxhw"])
    thresholds = number("nms_iou_threshold"), number("nms_score_threshold")
    if number("use_regular_nms", False):
        each = int(number("detections_per_class", _USUAL_DETECTIONS_PER_CLASS))
        found = detection.best_of_each_class(boxes, scores, most, each, *thresholds)
    else:
        found = detection.best_of_any_class(boxes, scores, most, labels, *thresholds)
    lists = (pad_or_crop(x, [(0, most * labels - x.shape[0]), *[(0, 0)] * (x.rank - 1)]) for x in found[:3])
    return [unsqueeze(ew.cast(x, F32), [0]) for x in (*lists, boxes.graph.sizes(found.number))]
