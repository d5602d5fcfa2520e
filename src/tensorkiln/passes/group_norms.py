"""Keeps the channels of an image last through a group norm.

Models spell it as a norm of the rows of `[batch, groups, rest]`. In such a view of a convolution's result, neighbours
lie a pixel apart. So the statistics are gathered for each channel instead, and the rest fuses into the next layer.
"""

from __future__ import annotations

from tensorkiln.core.symbolic import Size, product
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import Normalize, mean
from tensorkiln.ops.primitives.reindex import Reindex, apply_map, move_axis, reindex, reshape
from tensorkiln.passes.recognize import recognize_norm

_ENLARGEMENTS = range(2, 9)


def normalize_by_channel(value: Value) -> Value | None:
    norm = recognize_norm(value) if value.rank == 3 else None
    if not (norm and isinstance(op := norm.op, Normalize) and op.centered and (x := _image_behind(norm.operands[0]))):
        return None
    groups = value.shape[1]
    center = _group_mean(x, groups)
    deviation = ew.subtract(x, center)
    scale = ew.divide(1, ew.sqrt(ew.add(_group_mean(ew.multiply(deviation, deviation), groups), op.epsilon)))
    # The same deviation as another node, since one with two readers would be stored.
    return _as_rows(ew.multiply(ew.add(x, ew.negate(center)), scale), value)


def scale_groups_by_channel(value: Value) -> Value | None:
    """What follows the norm with a constant for each group."""
    if not isinstance(value.op, ew.Elementwise) or value.rank != 3 or len(value.operands) != 2:
        return None
    rows, constant = value.operands
    if constant.data is None or constant.shape not in ((), (1, value.shape[1], 1)) or not (x := _image_behind(rows)):
        return None
    members = x.shape[-1] // value.shape[1]
    spread = reindex(constant, x.shape[-1:], lambda at: (0, at // members, 0)) if constant.rank else constant
    return _as_rows(value.op(x, spread), value)


def restore_image(value: Value) -> Value | None:
    """The reshape at the end. At symbolic sizes, merging the two index maps would leave a division."""
    if not isinstance(value.op, Reindex) or not (x := _image_behind(rows := value.operands[0])):
        return None
    planes = move_axis(x, -1, 1)
    return planes if planes.shape == value.shape and apply_map(rows, value.op) is reshape(rows, value.shape) else None


def _image_behind(rows: Value) -> Value | None:
    """The tensor with its channels last of which these rows are groups, each of several channels."""
    if not isinstance(rows.op, Reindex) or rows.rank != 3 or (x := rows.operands[0]).rank < 3:
        return None
    (batch, groups, length), channels = rows.shape, x.shape[-1]
    if not (isinstance(groups, int) and isinstance(channels, int) and 0 < groups < channels and channels % groups == 0):
        return None
    x = _enlarged_to(x, length // (channels // groups))
    pixels = product(x.shape[1:-1])
    fits = batch == x.shape[0] and pixels != 1 and length == channels // groups * pixels
    return x if fits and _as_rows(x, rows) is rows else None


def _enlarged_to(x: Value, pixels: Size) -> Value:
    """By a nearest resize, whose index map has been merged with that of the rows."""
    batch, *space, channels = x.shape
    factor = next((n for n in _ENLARGEMENTS if pixels == product(n * size for size in space)), 1)
    shape = (batch, *(factor * size for size in space), channels)
    return reindex(x, shape, lambda *i: (i[0], *(at // factor for at in i[1:-1]), i[-1]))


def _as_rows(x: Value, like: Value) -> Value:
    return reshape(move_axis(x, -1, 1), like.shape)


def _group_mean(x: Value, groups: Size) -> Value:
    """It broadcasts to `x`. Each channel has its group's, so that a vector of channels finds them side by side."""
    if groups == 1:
        return mean(x, range(1, x.rank))
    means, members = mean(x, range(1, x.rank - 1)), x.shape[-1] // groups
    peers = reindex(means, (*means.shape, members), lambda *i: (*i[:-2], i[-2] // members * members + i[-1]))
    return reshape(mean(peers, [x.rank]), means.shape)
