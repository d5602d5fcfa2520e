"""Lets a window know of the padding that a model has spelled out, as causal layers do."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.movement import Pad, Padding
from tensorkiln.ops.primitives.reindex import Reindex, move_axis
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool, slide


def absorb_wide_padding(value: Value) -> Value | None:
    """The window then skips it. Narrow padding costs nothing in the copy that the window makes anyway."""
    op = value.op
    if not isinstance(op, Conv | Depthwise | Pool) or not (found := _padded_image(value.operands[0])):
        return None
    x, (images, *space, channels), fill = found
    identity = op.reducer.identity(value.dtype).value if isinstance(op, Pool) else 0
    if fill.scalar != identity or not images == channels == (0, 0):
        return None
    both = tuple((a + c, b + d) for (a, b), (c, d) in zip(space, op.window.padding, strict=True))
    window = replace(op.window, padding=both)
    return slide(replace(op, window=window), x, *value.operands[1:]) if window.has_wide_padding else None


def _padded_image(x: Value) -> tuple[Value, Padding, Value] | None:
    """What is padded, how, and with what. A model's input is still padded with its channels first."""
    if isinstance(x.op, Pad):
        return x.operands[0], x.op.padding, x.operands[1]
    if isinstance(x.op, Reindex) and isinstance(pad := x.operands[0].op, Pad) and move_axis(x, -1, 1) is x.operands[0]:
        (planes, fill), (images, channels, *space) = x.operands[0].operands, pad.padding
        return move_axis(planes, 1, -1), (images, *space, channels), fill
    return None
