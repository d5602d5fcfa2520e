"""Rules that give a window a better form."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from itertools import starmap
from operator import add, mul

import numpy as np

from tensorkiln.core.dtypes import F32
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Rule
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Pad, Padding
from tensorkiln.ops.primitives.reindex import Reindex, move_axis, reindex
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool, Window, slide
from tensorkiln.passes.affine import weights_of

_FEW_OUTPUTS = 3
_MOST_FOR_A_ROW, _MOST_FOR_A_WINDOW = 32, 18
"""Channels that taps may become. With more, or as many as the inputs, adding them up cost more than it gained."""


def absorb_wide_padding(value: Value) -> Value | None:
    """Of the kind that causal layers spell out. Narrow padding is free in the copy that a window makes anyway."""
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


def narrow_output_rules(lanes: int) -> tuple[Rule, ...]:
    def taps_as_channels(value: Value) -> Value | None:
        return _taps_as_channels(value, min(_FEW_OUTPUTS, lanes // 2))

    return (taps_as_channels,)


def _taps_as_channels(value: Value, most_outputs: int) -> Value | None:
    """A layer with very few outputs leaves its vectors nearly empty, as the last of a generator does.

    So each tap gets outputs of its own, which are then shifted and added. If that is too many, only a row's taps do.
    """
    op = value.op
    if not isinstance(op, Conv) or (filters := weights_of(value)) is None or value.dtype != F32:
        return None
    window, (groups, *_, inputs, outputs) = op.window, filters.shape
    if groups > 1 or outputs > most_outputs or max(window.strides) > 1 or window.has_wide_padding:
        return None
    rank = len(window.size)
    kept = 0 if math.prod(window.size) * outputs <= min(_MOST_FOR_A_WINDOW, inputs - 1) else rank - 1
    if not outputs < math.prod(window.size[kept:]) * outputs <= min(_MOST_FOR_A_ROW, inputs - 1):
        return None
    ones = (1,) * (rank - kept)
    rest = Window((*window.size[:kept], *ones), window.strides, (*window.dilations[:kept], *ones), window.padding)
    spread = np.moveaxis(filters, -2, 1 + kept).reshape(1, *rest.size, inputs, -1)
    parts = value.graph.add(Conv(rest), value.operands[0], value.graph.constant(spread))

    def shifted(number: int, tap: tuple[int, ...]) -> Value:
        steps = (0, *(0,) * kept, *map(mul, tap, window.dilations[kept:]), number * outputs)
        return reindex(parts, value.shape, lambda *i: tuple(map(add, i, steps)))

    return reduce(ew.add, starmap(shifted, enumerate(np.ndindex(window.size[kept:]))))
