"""Folding a sweep's tiles into totals."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Size, at_most, maximum
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.schedules.ascend.nests import COMBINE
from tensorkiln.schedules.ascend.tiles import Reduce, Vector, VectorOp, View
from tensorkiln.schedules.ascend.values import LEAST_PITCH, TileValues, Value

_BLOCK = 128
"""A longer sum is added in blocks of this many tiles, so that a small term does not meet a large total."""


def reduce_rows(values: TileValues, reducer: Reducer, terms: Value) -> Value:
    frame, totals, work = values.frame, values.temporary(True, False), values.temporary(True, False)
    with values.program.repeat("row", frame.rows) as row:
        total, source = View(totals.tile, row * LEAST_PITCH), View(terms.tile, row * frame.pitch)
        values.program.emit(Reduce(reducer, total, source, View(work.tile), frame.columns))
    return totals


class Accumulator:
    """Along rows it has a total for each row. Down columns it has one for each element of the tile, until the end."""

    def __init__(self, values: TileValues, reducer: Reducer, is_along_rows: bool, rows: Size, steps: Size) -> None:
        """`rows` is the most that a tile has, and `steps` how many tiles the sweep has."""
        self._values, self._reducer, self._is_along_rows, self._rows = values, reducer, is_along_rows, rows
        self._pitch = values.frame.pitch_of(not is_along_rows)
        self._total = self._cleared(values.temporary(True, not is_along_rows))
        is_long = reducer == Reducer.SUM and not at_most(steps, _BLOCK)
        self._block = self._cleared(values.temporary(True, not is_along_rows)) if is_long else self._total

    def add(self, terms: Value, step: Size) -> None:
        if self._is_along_rows:
            terms = reduce_rows(self._values, self._reducer, terms)
        self._combine(self._block, View(terms.tile), self._values.frame.rows)
        if self._block != self._total:
            with self._values.program.repeat("flush", (step % _BLOCK + 1) // _BLOCK):
                self._combine(self._total, View(self._block.tile), self._rows)
                self._cleared(self._block)

    def finish(self) -> Value:
        if self._block != self._total:
            self._combine(self._total, View(self._block.tile), self._rows)
        if self._is_along_rows:
            return self._total
        with self._values.program.repeat("row", maximum(self._rows - 1, 0)) as row:
            self._combine(self._total, View(self._total.tile, (row + 1) * self._pitch), 1)
        return replace(self._total, has_rows=False)

    def _cleared(self, totals: Value) -> Value:
        identity = float(self._reducer.identity(F32).value)
        self._values.program.emit(Vector(VectorOp.FILL, View(totals.tile), (identity,), self._rows * self._pitch))
        return totals

    def _combine(self, totals: Value, terms: View, rows: Size) -> None:
        op, view = VectorOp(COMBINE[self._reducer].value), View(totals.tile)
        self._values.program.emit(Vector(op, view, (view, terms), rows * self._pitch))
