"""A layer whose rows are typically few, as in a batch of one, and may be many.

A tile for the typical size would run at a half or a quarter of the peak on many rows. So it is planned for many, and a
single row gets the contraction's specialisation.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

from tensorkiln.core.symbolic import Size, highest, symbol
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.contraction import Blocking, Contraction
from tensorkiln.schedules.cpu.microkernel import MOST_ROWS, Tile

_MANY_ROWS, _SOME_ROWS = 128, 8


@dataclass(frozen=True, kw_only=True)
class OpenBatchContraction(Contraction):
    at_typical_size: Contraction

    @cached_property
    def _extents(self) -> tuple[int, int, Size, Size, int]:
        batch, height, rows, columns, depth = self.at_typical_size._extents
        return batch, height, symbol("rows", 0, highest(rows), min(highest(rows), _MANY_ROWS)), columns, depth

    def _tile_cycles(self, tile: Tile) -> float:
        """On average half of the last tile is idle, which counts for more in a small batch."""
        return super()._tile_cycles(tile) * (1 + max(tile.rows - 4, 0) / 2 / _SOME_ROWS)

    def configs(self) -> Iterator[Blocking]:
        """Tuning measures at the typical size, and may take what suits only that."""
        return iter(dict.fromkeys(itertools.chain(super().configs(), self.at_typical_size.configs())))


def for_any_batch(layer: Contraction) -> Contraction:
    rows = layer.sums.shape[-2]
    if not layer.may_have_one_row or not sized(rows) < min(highest(rows), MOST_ROWS):
        return layer
    parts = {field.name: getattr(layer, field.name) for field in fields(layer)}
    return OpenBatchContraction(**parts, at_typical_size=layer)
