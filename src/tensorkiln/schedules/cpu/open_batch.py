"""A layer whose rows are typically few, as in a batch of one, and may be many.

A tile for the typical size would run at a half or a quarter of the peak on many rows. So it is planned for many, and a
single row gets the contraction's specialisation. A product of two inputs may have a batch for its columns too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

from tensorkiln.core.symbolic import Size, highest, symbol
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.contraction import Blocking, Contraction, constants_behind
from tensorkiln.schedules.cpu.microkernel import MOST_ROWS, Tile
from tensorkiln.schedules.cpu.streaming import Total
from tensorkiln.schedules.family import Specialization

_MANY_ROWS, _SOME_ROWS = 128, 8


@dataclass(frozen=True, kw_only=True)
class OpenBatchContraction(Contraction):
    at_typical_size: Contraction
    as_reduction: Total | None
    """For a single row, if the right operand is an input: that is then read in place."""

    @cached_property
    def _extents(self) -> tuple[int, int, Size, Size, int]:
        batch, height, rows, columns, depth = self.at_typical_size._extents
        return batch, height, _as_many("rows", rows), _as_many("columns", columns), depth

    def _tile_cycles(self, tile: Tile) -> float:
        """On average half of the last tile is idle, which counts for more in a small batch."""
        return super()._tile_cycles(tile) * (1 + max(tile.rows - 4, 0) / 2 / _SOME_ROWS)

    def configs(self) -> Iterator[Blocking]:
        """Tuning measures at the typical size, and may take what suits only that."""
        return iter(dict.fromkeys(itertools.chain(super().configs(), self.at_typical_size.configs())))

    def specialization(self, config: Blocking) -> Specialization | None:
        if self.as_reduction:
            return Specialization(1 - self.sums.shape[-2], self.as_reduction.schedule(1.0))
        return super().specialization(config)


def _may_be_more(size: Size) -> bool:
    return sized(size) < min(highest(size), MOST_ROWS)


def _as_many(name: str, size: Size) -> Size:
    return symbol(name, 0, highest(size), min(highest(size), _MANY_ROWS)) if _may_be_more(size) else size


def for_any_batch(layer: Contraction, as_reduction: Total | None = None) -> Contraction:
    rows, columns = layer.sums.shape[-2:]
    is_batch = layer.may_have_one_row or not constants_behind(layer.right)
    if not ((is_batch and _may_be_more(rows)) or _may_be_more(columns)):
        return layer
    parts = {field.name: getattr(layer, field.name) for field in fields(layer)}
    return OpenBatchContraction(**parts, at_typical_size=layer, as_reduction=as_reduction)
