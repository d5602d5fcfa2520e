"""Cuts a picture into tiles whose workspace is bounded, and says which part of each tile's result to keep."""

from __future__ import annotations

import math
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.images.field import Field
from tensorkiln.images.network import Extent, Network

EXACT_TILE_BYTES = 128 << 20
BLENDED_TILE_BYTES = 512 << 20
"""Blending changes the result, so it waits until the memory matters."""
_SHORTEST_SIDE = 64
_BLENDED_STRIDE = 32
"""The strides of a model that is not local are unknown. This is a multiple of the usual ones."""


class Cut(NamedTuple):
    """A tile along one axis."""

    start: int
    length: int
    """What it reads of the picture, which is continued by repeating its edge."""
    kept: slice
    """The part of its result that is used, ..."""
    place: int
    """... where that goes in the whole result, ..."""
    fade: int
    """... and over how many pixels it takes over from the tile before."""


@dataclass(frozen=True)
class Tiling:
    rows: tuple[Cut, ...]
    columns: tuple[Cut, ...]
    tile_result: tuple[int, ...]
    """The shape of what the model makes of each tile."""
    blended_because: str | None = None

    @property
    def count(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def tile(self) -> Extent:
        return self.rows[0].length, self.columns[0].length

    @property
    def result(self) -> Extent:
        height, width = (cut.place + cut.kept.stop - cut.kept.start for cut in (self.rows[-1], self.columns[-1]))
        return height, width


class Tiler:
    def __init__(self, network: Network, longest_side: int | None, max_pixels: int) -> None:
        self._network, self._longest_side, self._max_pixels = network, longest_side, max_pixels
        self._lock = threading.Lock()
        self._remembered = lru_cache(256)(self._tiling)

    def for_picture(self, extent: Extent) -> Tiling:
        seen = self._network.seen_extent(extent)
        if math.prod(seen) > max(self._max_pixels, math.prod(extent)):
            raise InputError(f"resized, its {seen[1]}x{seen[0]} pixels are more than the limit of {self._max_pixels:,}")
        with self._lock:  # The symbolic algebra is for one thread at a time.
            return self._remembered(seen if self._network.leaves_resize else extent)

    def runs_whole(self, extent: Extent) -> bool:
        """Whether a picture, once it is resized and cropped, needs neither padding nor tiles."""
        try:
            longest = max(self._network.seen_extent(extent))
        except InputError:  # Those would not help.
            return True
        with self._lock, suppress(InputError):
            self._network.result_shape(extent)
            is_small = self._network.workspace_bytes(extent) <= BLENDED_TILE_BYTES
            return is_small and longest <= (self._longest_side or longest)
        return False

    def _tiling(self, extent: Extent) -> Tiling:
        network = self._network
        if network.resizes or not network.makes_pictures:
            tile = extent if network.resizes else (network.padded(0, extent[0]), network.padded(1, extent[1]))
            shape = network.result_shape(tile)
            height, width = shape[1:3] if network.makes_pictures else (0, 0)
            return Tiling((Cut(0, tile[0], slice(0, height), 0, 0),), (Cut(0, tile[1], slice(0, width), 0, 0),), shape)
        sides = self._sides(extent, EXACT_TILE_BYTES)
        fields = [
            network.field(axis, network.padded(axis, extent[axis])) for axis in (0, 1) if sides[axis] < extent[axis]
        ]
        if any(isinstance(field, str) for field in fields):
            sides = self._sides(extent, BLENDED_TILE_BYTES)
        (rows, why), (columns, why_else) = (self._cuts(axis, extent[axis], sides[axis]) for axis in (0, 1))
        return Tiling(rows, columns, network.result_shape((rows[0].length, columns[0].length)), why or why_else)

    def _sides(self, extent: Extent, most_bytes: int) -> Extent:
        """The longest that a tile should be along each axis."""
        network = self._network
        if self._longest_side:
            height = width = self._longest_side
        elif (whole := network.workspace_bytes(extent)) <= most_bytes:
            height, width = extent
        else:
            area = max(math.prod(extent) * most_bytes // whole, _SHORTEST_SIDE**2)
            # One cut across a side that is only a little too long costs a halo, and saves little.
            short = min(extent) if min(extent) ** 2 <= 2 * area else math.isqrt(area)
            height, width = (short, area // short) if extent[0] <= extent[1] else (area // short, short)
        return network.fixed(0) or height, network.fixed(1) or width

    def _cuts(self, axis: int, length: int, side: int) -> tuple[tuple[Cut, ...], str | None]:
        network = self._network
        fixed = network.fixed(axis)
        padded = max(fixed, length) if fixed else network.padded(axis, length)
        if length <= side or not network.scale(axis):
            end = network.result_length(axis, padded)
            end -= math.floor((padded - length) * network.scale(axis)) if padded > length else 0
            return (Cut(0, padded, slice(0, max(end, 1)), 0, 0),), None
        field = network.field(axis, padded)
        if isinstance(field, Field) and fixed and 4 * self._advance(axis, fixed, field, 0) < fixed:
            field = "the model's size is fixed, and too small for its receptive field"
        if isinstance(field, Field):
            return self._spread(axis, length, padded, side, field, 0), None
        scale = network.scale(axis)
        stride = scale.denominator if fixed else math.lcm(scale.denominator, network.period(axis), _BLENDED_STRIDE)
        # Tiles overlap by a quarter. Their outer rims are dropped, and one fades into the other in between.
        rim = math.floor(side * scale / 16)
        cuts = self._spread(axis, length, padded, side, Field(stride, scale, rim, rim), 2 * rim)
        return cuts, field if len(cuts) > 1 else None

    def _advance(self, axis: int, tile: int, field: Field, fade: int) -> int:
        """How far apart two tiles can start."""
        usable = self._network.result_length(axis, tile) - field.before - field.after - fade
        return math.floor(usable / field.scale) // field.stride * field.stride

    def _spread(self, axis: int, length: int, padded: int, side: int, field: Field, fade: int) -> tuple[Cut, ...]:
        """As few tiles as `side` allows, all of one length, which differs from the picture's by whole strides."""
        tile, stride = self._network.fixed(axis), field.stride
        if tile is None:
            overlap = padded - self._advance(axis, padded, field, fade)
            longest = max(side, 2 * overlap + stride)
            longest -= (longest - padded) % stride
            count = max(-(-(padded - overlap) // (longest - overlap)), 1)
            tile = -(-(padded + (count - 1) * overlap) // count)
            tile += (padded - tile) % stride
            tile = next((n for n in range(tile, padded, stride) if self._network.padded(axis, n) == n), padded)
        else:
            padded += (tile - padded) % stride
        starts = [*range(0, padded - tile, max(self._advance(axis, tile, field, fade), stride)), padded - tile]
        offsets = [int(start * field.scale) for start in starts]
        last = offsets[-1] + self._network.result_length(axis, tile) - math.floor((padded - length) * field.scale)
        places = [0, *(offset + field.before for offset in offsets[1:])]
        ends = [*(min(place + fade, last) for place in places[1:]), last]
        return tuple(
            Cut(start, tile, slice(place - offset, end - offset), place, fade if start else 0)
            for start, offset, place, end in zip(starts, offsets, places, ends, strict=True)
            if place < end
        )
