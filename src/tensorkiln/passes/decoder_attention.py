"""What makes a decoder's attention cheaper than another's: its mask is a window, and its heads share their keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Shape, Size, at_most, index, maximum, minimum, symbols_of
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import axes_of
from tensorkiln.kernel.attention_stages import KeyWindow
from tensorkiln.ops.analysis.masks import Places, broadcast_position, places_where, uniform_value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.attention import Adjustment, Attention
from tensorkiln.ops.primitives.reindex import Reindex, reindex, reshape

_HIDING = -1e30
"""Exporters write the lowest float for minus infinity. Beside a key that is seen, such a logit has no weight."""


def mask_to_window(value: Value) -> Value | None:
    """A mask that hides all outside a band of diagonals. It is dropped if that is all that it does."""
    if not isinstance(op := value.op, Attention) or op.window.ends or value.dtype != F32:
        return None
    scores = (*value.shape[:-1], value.operands[1].shape[-1])
    extras, kept, margins = value.operands[3:], list(op.adjustments), list[Size]()
    for number, adjustment in reversed(list(enumerate(op.adjustments))):
        if (mask := _mask_of(adjustment, extras, axes_of(scores))) is None:
            break
        unchanged, weighty, finite = mask
        window, is_whole = _window_of(weighty.margins, scores)
        # A query from which the lowest float hides every key gives all of them a weight, those outside the window too.
        is_decisive = weighty == finite or (number == len(op.adjustments) - 1 and _shows_each_a_key(window, scores))
        if unchanged == weighty and weighty.is_exact and is_whole and is_decisive:
            del kept[number]
            margins += weighty.margins
        else:
            margins += finite.margins
        if adjustment.op is not ew.add or weighty != finite:
            break
    window, _ = _window_of(margins, scores)
    if not window.ends:
        return None
    used = sorted({n for each in kept for n in each.operands if n is not None})
    adjustments = (
        Adjustment(each.op, tuple(n if n is None else used.index(n) for n in each.operands)) for each in kept
    )
    windowed = replace(op, adjustments=tuple(adjustments), window=window)
    return value.graph.add(windowed, *value.operands[:3], *(extras[n] for n in used))


def _mask_of(adjustment: Adjustment, extras: Sequence[Value], at: Shape) -> tuple[Places, Places, Places] | None:
    """Where it leaves a score as it is, where it leaves it some weight, and where it leaves it finite."""
    op, numbers = adjustment
    if op not in (ew.add, ew.where) or numbers.count(None) != 1:
        return None
    mask, *others = (extras[n] for n in numbers if n is not None)
    position = broadcast_position(mask, at)
    if op is ew.add:
        return (
            places_where(mask, position, lambda bias: bias == 0),
            places_where(mask, position, lambda bias: ~(bias <= _HIDING)),
            places_where(mask, position, lambda bias: bias != -np.inf),
        )
    if (penalty := uniform_value(others[0])) is not None and penalty <= _HIDING:
        shown = places_where(mask, position, lambda condition: condition == (numbers[1] is None))
        return shown, shown, shown if penalty == -np.inf else Places()
    return None


def _window_of(margins: Sequence[Size], scores: Shape) -> tuple[KeyWindow, bool]:
    """The narrowest that the margins imply, and whether it implies them all."""
    *_, query, key = axes = axes_of(scores)
    firsts, lasts = list[Size](), list[Size]()
    for margin in margins:
        for diagonal in (key - query, key) if query.high == 0 else (key - query,):
            if symbols_of(first := diagonal - margin).isdisjoint(axes):
                firsts.append(first)
            elif symbols_of(last := diagonal + margin).isdisjoint(axes):
                lasts.append(last)
    window = KeyWindow(reduce(maximum, firsts) if firsts else None, reduce(minimum, lasts) if lasts else None)
    return window, len(firsts) + len(lasts) == len(margins)


def _shows_each_a_key(window: KeyWindow, scores: Shape) -> bool:
    *_, queries, keys = scores
    start, stop = window.bounds(index("query", queries), keys)
    return all(at_most(a + 1, b) or (a, b) == (0, keys) for a in (0, start) for b in (stop, keys))


def group_heads(value: Value) -> Value | None:
    """Keys and values that are repeated for several heads in a row are broadcast over a new axis for those."""
    if not isinstance(value.op, Attention) or value.rank < 3 or not isinstance(heads := value.shape[-3], int):
        return None
    queries, keys, values, *extras = value.operands
    group = math.gcd(*(_repeats(x) if x.rank == value.rank and x.shape[-3] == heads else 1 for x in (keys, values)))
    if group == 1 or any(0 < x.rank < value.rank for x in (queries, *extras)):
        return None

    def grouped(x: Value) -> Value:
        if not x.rank:
            return x
        return reshape(x, (*x.shape[:-3], *((1, 1) if x.shape[-3] == 1 else (heads // group, group)), *x.shape[-2:]))

    def shared(x: Value) -> Value:
        shape = (*x.shape[:-3], heads // group, 1, *x.shape[-2:])
        return reindex(x, shape, lambda *i: (*i[:-4], i[-4] * group, *i[-2:]))

    attended = value.graph.add(value.op, grouped(queries), shared(keys), shared(values), *map(grouped, extras))
    return reshape(attended, value.shape)


def _repeats(x: Value) -> int:
    """How many heads in a row are the same elements."""
    heads, axes = x.shape[-3], axes_of(x.shape)
    assert isinstance(heads, int)
    for group in range(heads, 1, -1) if isinstance(x.op, Reindex) else ():
        if heads % group == 0:
            assert isinstance(x.op, Reindex)
            head, member = index("head", heads // group), index("member", group)
            source = x.op.source_of((*axes[:-3], head * group + member, *axes[-2:]))
            if not any(member in symbols_of(at) for at in source):
                return group
    return 1
