"""The receptive field of a graph that makes a picture from a picture, along one axis.

At a probe size, a walk follows that axis through the graph. For each value it finds the positions that are computed
in the same way as those in the middle. The others have met padding, so in a tile they would differ from the whole
picture. Index maps and tables of weights are judged by their values, however the model spelled them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.indexing import evaluate_over
from tensorkiln.core.symbolic import symbols_of
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Dimensions
from tensorkiln.kernel.algorithm import axes_of
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Concat, Gather, Pad
from tensorkiln.ops.primitives.reduce import LogSoftmax, Normalize, Reduce, Softmax
from tensorkiln.ops.primitives.reindex import Reindex
from tensorkiln.ops.primitives.window import Windowed

_LONGEST_PERIOD = 64
_WEIGHT_NOISE = 2e-3
"""A resize finds its positions in float32, so some thousand pixels along, its weights repeat only this well."""


class NotLocal(Exception):
    """Tiles cannot give the result of the whole picture. The message says why."""


@dataclass(frozen=True)
class Field:
    stride: int
    """A tile may start at any multiple of this many pixels."""
    scale: Fraction
    """Pixels of the result for each of the picture."""
    before: int
    after: int
    """How many pixels at each end of the result depend on there being an edge."""
    patterns: tuple[Array, ...] = field(default=(), compare=False, repr=False)
    """The offsets and weights that the graph works out from its sizes."""

    def is_like(self, other: Field) -> bool:
        pairs = zip(self.patterns, other.patterns, strict=False)
        return self == other and all(a.shape == b.shape and _close(a, b).all() for a, b in pairs)


@dataclass(frozen=True)
class _Track:
    """Where the picture's axis is in a value."""

    axis: int
    step: Fraction
    """The picture's pixels for each position."""
    regular: Array
    """For each position, whether it is computed like those in the middle."""


class _Repeat(NamedTuple):
    period: int
    rise: Array
    regular: Array


def field_along(graph: Graph, axis: int, dimensions: Dimensions) -> Field:
    """For a graph with one input and one output, which both have the pixels' axes in the same places."""
    if graph.definitions:
        raise NotLocal("some of the model's sizes depend on the data")
    (picture,), (result,) = graph.inputs.values(), graph.outputs.values()
    walk = _Walk(dimensions)
    walk.tracks[picture] = _Track(axis, Fraction(1), np.ones(dimensions.size(picture.shape[axis]), bool))
    for value in graph.order():
        if any(operand in walk.tracks for operand in value.operands):
            walk.tracks[value] = walk.follow(value)
    track = walk.tracks.get(result)
    if track is None or track.axis != axis:
        raise NotLocal("the rows and columns of the result are not those of the picture")
    middle = len(track.regular) // 2
    if not track.regular[middle]:
        raise NotLocal("every pixel of the result depends on the picture's edges")
    before, after = (len(half) - _leading(half) for half in (track.regular[middle::-1], track.regular[middle:]))
    stride = math.lcm(*walk.strides, *(track.step.numerator for track in walk.tracks.values()))
    return Field(stride, 1 / track.step, before, after, tuple(walk.patterns))


def _leading(flags: Array) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


def _close(a: Array, b: Array) -> Array:
    return np.asarray(np.isclose(a, b, rtol=0, atol=_WEIGHT_NOISE, equal_nan=True))


def _refusal(value: Value, reason: str) -> NotLocal:
    return NotLocal(f"{repr(value.origins[0]) if value.origins else value.op.name} {reason}")


class _Walk:
    def __init__(self, dimensions: Dimensions) -> None:
        self.tracks: dict[Value, _Track] = {}
        self.strides: list[int] = []
        self.patterns: list[Array] = []
        self._dimensions = dimensions
        self._known: dict[Value, Array] = {}

    def follow(self, value: Value) -> _Track:
        op, (first, *others) = value.op, value.operands
        if isinstance(op, Elementwise | Concat):
            return self._side_by_side(value)
        if first in self.tracks and not any(operand in self.tracks for operand in others):
            track = self.tracks[first]
            match op:
                case Windowed() if 0 < track.axis < value.rank - 1:
                    return self._window(op, track)
                case Reindex():
                    return self._index_map(value, op, track)
                case Pad():
                    return replace(track, regular=np.pad(track.regular, self._dimensions.shape(op.padding[track.axis])))
                case Gather() if op.axis != track.axis:
                    return replace(track, axis=track.axis + (others[0].rank - 1) * (op.axis < track.axis))
                case Gather() if others[0].rank == 1:
                    picked = self._evaluate(others[0]).clip(0, len(track.regular) - 1)
                    return self._moved(value, track, track.axis, picked[:, None], [])
                case Reduce() if track.axis not in op.axes:
                    return track
                case Softmax() | LogSoftmax() | Normalize() if track.axis < value.rank - 1:
                    return track
                case MatMul() if track.axis < value.rank - 1 and others[0].rank == 2:
                    return track
        raise _refusal(value, "may combine pixels that are any distance apart")

    def _window(self, op: Windowed, track: _Track) -> _Track:
        window, place = op.window, track.axis - 1
        padded = np.pad(track.regular, self._dimensions.shape(window.padding[place]))
        under = np.lib.stride_tricks.sliding_window_view(padded, window.reach[place])[:: window.strides[place]]
        return _Track(track.axis, track.step * window.strides[place], np.asarray(under.all(axis=1)))

    def _side_by_side(self, value: Value) -> _Track:
        first, *others = (self.tracks[operand] for operand in value.operands if operand in self.tracks)
        is_lengthened = isinstance(value.op, Concat) and value.op.axis == first.axis
        if is_lengthened or any(
            (t.axis, t.step, t.regular.size) != (first.axis, first.step, first.regular.size) for t in others
        ):
            raise _refusal(value, "joins pixels from different places")
        regular = np.logical_and.reduce([track.regular for track in (first, *others)])
        for operand in (operand for operand in value.operands if operand not in self.tracks):
            if operand.rank and operand.shape[first.axis] != 1:
                table = np.moveaxis(self._evaluate(operand), first.axis, 0).reshape(len(regular), -1)
                repeat = self._repeat(value, table)
                if not _close(repeat.rise, np.zeros(1)).all():
                    raise _refusal(value, "treats each position differently")
                self.strides.append((first.step * repeat.period).numerator)
                regular &= repeat.regular
            elif operand.data is None:
                self.patterns.append(self._evaluate(operand).astype(float))
        return replace(first, regular=regular)

    def _index_map(self, value: Value, op: Reindex, track: _Track) -> _Track:
        """The axis may be split, as by a pixel unshuffle. It goes on in the longest of its parts."""
        axes, shape = axes_of(op.shape), self._dimensions.shape(op.shape)
        indices = [self._dimensions.substitute(at) for at in op.indices]
        own = indices.pop(track.axis)
        parts = [place for place, axis in enumerate(axes) if axis in symbols_of(own)]
        if not parts:
            raise _refusal(value, "picks one row or column")
        place = max(parts, key=shape.__getitem__)
        grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
        moving = [own, *(at for at in indices if axes[place] in symbols_of(at))]
        sources, *others = (np.moveaxis(evaluate_over(at, grid), place, 0).reshape(shape[place], -1) for at in moving)
        return self._moved(value, track, place, sources, others)

    def _moved(self, value: Value, track: _Track, axis: int, sources: Array, others: Sequence[Array]) -> _Track:
        """Position `n` of the result reads the positions `sources[n]`, at the indices `others` on the other axes."""
        repeat = self._repeat(value, np.concatenate([sources, *others], axis=1))
        rise, count = int(repeat.rise[0]), sources.shape[1]
        if rise < 1 or (repeat.rise[:count] != rise).any() or repeat.rise[count:].any():
            raise _refusal(value, "does not keep the pixels in order")
        is_late, reads_late = np.arange(len(sources)) >= len(sources) / 2, sources >= len(track.regular) / 2
        if (is_late[:, None] != reads_late)[~repeat.regular].any():
            raise _refusal(value, "wraps around the picture")
        self.strides.append((track.step * rise).numerator)
        return _Track(axis, track.step * rise / repeat.period, repeat.regular & track.regular[sources].all(axis=1))

    def _repeat(self, value: Value, table: Array) -> _Repeat:
        """The shortest period after which, in the middle half of a table, each column has risen by a fixed amount."""
        length, table = len(table), table.astype(float)
        rows = np.arange(length)
        for period in range(1, min(_LONGEST_PERIOD, (length - 1) // 2) + 1):
            start = length // 2 // period * period
            rise = np.rint(table[start + period] - table[start])
            pattern = table[start : start + period] - start // period * rise
            expected = pattern[rows % period] + (rows // period)[:, None] * rise
            regular = np.asarray(_close(table, expected).all(axis=1))
            if regular[length // 4 : length - length // 4].all():
                self.patterns.append(pattern)
                return _Repeat(period, rise, regular)
        raise _refusal(value, "treats each position differently")

    def _evaluate(self, value: Value) -> Array:
        """A value that does not depend on the picture."""
        if value not in self._known:
            if not value.op.folds:
                raise _refusal(value, "has no meaning that the compiler knows")
            with np.errstate(all="ignore"):
                result = value.op.evaluate(self._dimensions, *map(self._evaluate, value.operands))
            self._known[value] = np.asarray(result, value.dtype.numpy)
        return self._known[value]
