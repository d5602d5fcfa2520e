"""The inner loops that the automatic schedule gives one stage of a user's algorithm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from tensorkiln.core.dtypes import BOOL, I64, U8
from tensorkiln.core.indexing import flatten, stride_along
from tensorkiln.core.symbolic import Quotient, Symbol, highest, symbols_of, terms_of
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of, reads
from tensorkiln.kernel.expr import Constant, Expr, Guard, Index, Lookup, Opcode, Operation, Read, walk
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.likely import Likely
from tensorkiln.kernel.schedule import MOST_LANES, Loop, Schedule, Tail
from tensorkiln.kernel.spans import unclamped
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.kernel.tuples import parts_of
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.consumers import runs_along_terms
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.cpu.microkernel import Tile, split_columns, split_rows

MOST_CHANNELS = 4
_TILE_ROWS = 6
_LOOKUPS_AT_ONCE = 8
_WIDEST = 4
"""Vectors side by side. With 6 rows, two of them fill 16 registers and four fill 32."""


class StageLoops:
    """Vectors run along the stage's columns, or along the reduction that it consumes if memory does.

    The columns are its last axis, unless that holds a pixel's few channels. A reduction in which one factor ignores
    the columns and another some other axis is a contraction, and gets a tile.
    """

    def __init__(self, target: Target, stage: Stage, consumers: Mapping[Stage, Stage]) -> None:
        self._target, self._stage = target, stage
        self.total = total = next((total for total, consumer in consumers.items() if consumer is stage), None)
        long = long_axes(stage)
        self.column = long[-1] if long else None
        self._row = shared_axis(total) if total else None
        lanes = min(lanes_for(target, stage.body), target.lanes(stage.dtype))
        if total:
            floats = (node.dtype for node in walk(total.body) if node.dtype.is_float)
            lanes = min(MOST_LANES, *map(target.lanes, (total.dtype, *floats)))
            if has_narrow_values(total) or (_sums_each_channel(total) and total.dtype.is_integer):
                lanes = min(2 * lanes, target.lanes(U8))  # The narrower values then fill more of a register.
        is_along_terms = total and (runs_along_terms(total, self.column) or _sums_each_channel(total))
        self.row_lanes = lanes if is_along_terms and self._row is None else 0
        """If the vectors run along the reduction, their lanes."""
        self._channel = channel_axis(stage)
        vectors = _WIDEST if total else 1
        if self._row is not None:
            vectors = min(target.registers // (_TILE_ROWS + 1), _WIDEST)
        elif total and self._channel is not None:
            vectors = _WIDEST // 2
        columns = sized(stage.shape[long[-1]]) if long else 1
        self._tile = Tile(1 if self._row is None else _TILE_ROWS, min(vectors, blocks(columns, lanes)), lanes)

    @property
    def width(self) -> int:
        """The elements along the columns that are computed together."""
        return 1 if self.row_lanes else self._tile.columns

    @property
    def lanes(self) -> int:
        return self._tile.lanes

    @property
    def is_plain(self) -> bool:
        """Whether it consumes no reduction."""
        return self.total is None

    def goes_by_rows(self, axis: int) -> bool:
        """Whether it loses nothing by being computed for one position on this axis at a time."""
        return self._row is None and self.column is not None and axis < self.column

    def joint_planes(self, body: Expr) -> int | None:
        """A short axis in front, such as colours, if its planes are made from the same pixels and so go together."""
        if not self.is_plain or self._channel is not None or self.column is None:
            return None
        column = self._stage.axes[self.column]
        moving = [read for read in reads(body) if column in read.symbols]
        for place in range(self.column - 1):
            axis, size = self._stage.axes[place], self._stage.shape[place]
            is_short = isinstance(size, int) and 1 < size <= MOST_CHANNELS
            if is_short and any(axis not in read.symbols or axis in symbols_of(read.indices[-1]) for read in moving):
                return place
        return None

    def place_of_column(self, reader: Stage, read: Read) -> int | None:
        """Which index of a read the vectors run along. The reader is the stage, or the reduction that it consumes."""
        column = None if self.column is None or self.row_lanes else reader.axes[self.column]
        places = [place for place, at in enumerate(read.indices) if column in symbols_of(at)]
        return places[0] if len(places) == 1 else None

    def layout_for(self, read: Read) -> Layout | None:
        """Panels, if this read of a contraction's is of the operand that each row of tiles passes over."""
        if self.total is None or self._row is None or self.column is None:
            return None
        row, column = self.total.axes[self._row], self.total.axes[self.column]
        if row in read.symbols or [at for at in read.indices if column in symbols_of(at)] != [column]:
            return None
        panelled = read.indices.index(column)
        depth = [place for place, at in enumerate(read.indices) if not symbols_of(at).isdisjoint(self.total.reduced)]
        outer = [place for place in range(len(read.indices)) if place != panelled and place not in depth]
        return Layout((*outer, panelled, *depth), panelled, self._tile.columns)

    def schedule(self, s: Schedule, body: Expr, axes: Sequence[Loop], is_flat: bool) -> None:
        """`body` has the inlined stages in it. With `is_flat`, vectors run over the channels as well as the columns."""
        if self.column is None or self.row_lanes:
            return
        stage, tile = self._stage, self._tile
        if self.total is None:
            inner = self._vectorize(s, body, axes, is_flat)
        else:
            panels, *inner = split_columns(s, axes[self.column], tile)
            if self._row is not None and axes[self._row].kind == LoopKind.SERIAL:
                row_tiles, row = split_rows(s, axes[self._row], stage.shape[self._row], tile)
                inner = [row_tiles, row, *inner]
            elif self._row is None and self._channel is not None:
                s.unroll(self._in_planes(s, axes))
                inner.insert(-1, axes[self._channel])
            inner.insert(0, panels)
        s.reorder(*(loop for loop in s.loops(stage) if loop not in inner), *inner)

    def _vectorize(self, s: Schedule, body: Expr, axes: Sequence[Loop], is_flat: bool) -> list[Loop]:
        """The innermost loops of a plain stage."""
        assert self.column is not None
        stage, columns, unrolled = self._stage, axes[self.column], list[Loop]()
        if stage in s.layouts:
            return list(s.vectorize(columns, self._tile.lanes))
        extent, channel = highest(stage.shape[self.column]), self._channel
        if channel is not None and is_flat and _gathers_pixels(stage, body):
            unrolled.append(axes[channel])
        elif channel is not None and is_flat:
            s.reorder(
                *(loop for loop in s.loops(stage) if loop not in (columns, axes[channel])), columns, axes[channel]
            )
            columns, extent = s.fuse(columns, axes[channel]), extent * highest(stage.shape[channel])
        elif channel is not None:
            unrolled.append(self._in_planes(s, axes))
        elif (plane := self.joint_planes(body)) is not None:
            unrolled.append(axes[plane])
        if (channel is None or stage in s.layouts) and _is_enlarged(body, stage.axes[self.column]):
            columns, pair = s.split(columns, 2, Tail.PEEL)
            unrolled, extent = [*unrolled, pair], extent // 2
        if s.placements[stage] and isinstance(stage.body, Guard) and channel is None:
            s.partition(stage)
        s.unroll(*unrolled)
        if _only_looks_up(self._target, body, stage.axes[self.column]):
            runs, element = s.split(columns, _LOOKUPS_AT_ONCE, Tail.PEEL)
            s.unroll(element)
            return [runs, element, *unrolled]
        lanes = min(lanes_for(self._target, body), 1 << max(extent // 2, 4).bit_length())
        vectors, lane = s.vectorize(columns, lanes, Tail.SHIFT)
        return [vectors, *unrolled, lane]

    def _in_planes(self, s: Schedule, axes: Sequence[Loop]) -> Loop:
        """Store each channel's row apart, unless the layout is the caller's. Returns the loop over the channels."""
        assert self.column is not None and self._channel is not None
        if self._stage is not s.output:
            order = [place for place in range(len(axes)) if place != self.column]
            s.store_as(self._stage, Layout((*order, self.column)))
        return axes[self._channel]


def channel_axis(stage: Tensor) -> int | None:
    """The last axis, if it is too short for a vector and there is a longer one."""
    *others, last = (1, *stage.shape)
    is_short = isinstance(last, int) and 1 < last <= MOST_CHANNELS
    return len(stage.shape) - 1 if is_short and highest(others[-1]) > 2 * MOST_CHANNELS else None


def keeps_pixels_whole(bodies: Mapping[Stage, Expr], own: Set[Stage]) -> bool:
    """Whether every stage treats a pixel's channels alike, so that a row of pixels is one run that needs no shuffle."""

    def runs_along(node: Expr, x: Symbol, c: Symbol) -> bool:
        if isinstance(node, Index):
            return node.symbols.isdisjoint((x, c))
        if not isinstance(node, Read) or node.symbols.isdisjoint((x, c)):
            return not any(c in symbols_of(size) for size in node.sizes)
        offset = Likely(x, lambda _: True).size(flatten(node.indices, node.tensor.shape))
        is_stored_so = not isinstance(node.tensor, Stage) or channel_axis(node.tensor) is not None
        return is_stored_so and (stride_along(offset, x), stride_along(offset, c)) == (c.high + 1, 1)

    return all(
        stage not in own
        and not stage.reducer
        and (_gathers_pixels(stage, body) or all(runs_along(node, *stage.axes[-2:]) for node in walk(body)))
        for stage, body in bodies.items()
        if channel_axis(stage) is not None and not isinstance(stage, Update)
    )


def _gathers_pixels(stage: Stage, body: Expr) -> bool:
    """Whether it takes each pixel from a column that is computed, as a resize does, so that any layout serves it."""
    x, c = stage.axes[-2:]
    picked = {node.position for node in walk(body) if isinstance(node, Lookup) and x in node.value.symbols}
    pixels = [read for read in reads(body) if c in read.symbols and channel_axis(read.tensor) is not None]
    return bool(pixels) and all(symbols_of(read.indices[-2]) & picked for read in pixels)


def lanes_for(target: Target, body: Expr) -> int:
    """As many as fill a register with the narrowest type, while the widest takes at most two."""
    # Positions are int64, but most of their arithmetic is the same in all lanes, or folds.
    nodes = [node for node in walk(body) if node.dtype != I64 or isinstance(node, Read) or node is body]
    widths = [target.lanes(node.dtype) for node in nodes if node.dtype != BOOL and node.symbols] or [16]
    by_lane = any(isinstance(node, Lookup) for node in nodes)
    return min(max(widths), 2 * min(widths), 16 if by_lane else MOST_LANES, target.lanes(U8))


def instructions(body: Expr) -> float:
    """Roughly how many vector instructions a formula takes."""
    costs = {Opcode.CAST: 0.25, Opcode.BITCAST: 0, Opcode.DIV: 4, Opcode.SQRT: 6}
    return 0.25 + sum(
        costs.get(node.opcode, 1) if isinstance(node, Operation) else 16 if isinstance(node, Lookup) else 1
        for node in walk(body)
        if not isinstance(node, Constant)
    )


def shared_axis(total: Stage) -> int | None:
    """The nearest axis along which a vector that the reduction loads stays the same."""
    if not (long := long_axes(total)):
        return None
    loaded = [x for x in walk(total.body) if isinstance(x, Read | Lookup) and total.axes[long[-1]] in x.symbols]
    shared = (place for place in reversed(long[:-1]) if all(total.axes[place] not in x.symbols for x in loaded))
    return next(shared, None) if loaded else None


def has_narrow_values(total: Stage) -> bool:
    """Whether it keeps a tuple of which some values are narrower than its planes."""
    return any(value.dtype.bytes < total.dtype.bytes for value in parts_of(total.body))


def _sums_each_channel(total: Stage) -> bool:
    """Whether its few results would leave a vector nearly empty, while its terms are a row of interleaved pixels."""
    moving = [read for read in reads(total.body) if total.reduced[-1] in read.symbols]
    is_row = all(channel_axis(x.tensor) and stride_along(x.indices[-2], total.reduced[-1]) == 1 for x in moving)
    is_long = sized(extent_of(total.reduced[-1])) >= MOST_LANES
    return bool(moving) and is_row and is_long and all(highest(size) <= MOST_CHANNELS for size in total.shape[-1:])


def long_axes(stage: Stage) -> list[int]:
    return [place for place, size in enumerate(stage.shape[: channel_axis(stage)]) if size != 1]


def _only_looks_up(target: Target, body: Expr, column: Symbol) -> bool:
    """A table is read lane by lane, so with no arithmetic to share, vectors only add moves into and out of lanes."""
    if not isinstance(body, Lookup) or column not in body.value.symbols:
        return False
    is_in_registers = "avx512" in target.features and body.dtype.bytes == 1 and body.position.high == 255
    return not is_in_registers and all(x.opcode == Opcode.CAST for x in walk(body) if isinstance(x, Operation))


def _is_enlarged(body: Expr, column: Symbol) -> bool:
    """Whether it reads at half the column. Even and odd columns then share their loads, and need no shuffle."""
    indices = (unclamped(*pair) for read in reads(body) for pair in zip(read.indices, read.tensor.shape, strict=True))
    atoms = (atom for at in indices for monomial in terms_of(at) for atom in monomial)
    return any(isinstance(atom, Quotient) and atom.right == 2 and column in atom.symbols for atom in atoms)
