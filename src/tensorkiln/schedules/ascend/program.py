"""Writing a phase, statement by statement."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.core.dtypes import DType
from tensorkiln.core.indexing import unflatten
from tensorkiln.core.symbolic import Size, Symbol, ceil_div, highest, index, lowest, minimum, product, symbol
from tensorkiln.kernel.algorithm import extent_of
from tensorkiln.schedules.ascend.tiles import For, Let, LocalBuffer, Phase, Queue, Statement, Step, Tile, Unit

_MOST_TASKS = 2**62


class Program:
    def __init__(self) -> None:
        self.setup: list[Statement] = []
        """What a core does once, before its first task."""
        self.block: list[Statement] = []
        """The innermost one that is open."""
        self._parameters: dict[Symbol, Size] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._tasks, self._task = symbol("tasks", 0, _MOST_TASKS), symbol("task", 0, _MOST_TASKS)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers[stem])}"

    def emit(self, *statements: Statement) -> None:
        self.block += statements

    def parameter(self, stem: str, value: Size) -> Size:
        """A size that the host works out."""
        if isinstance(value, int):
            return value
        parameter = symbol(self.name(stem), lowest(value), highest(value))
        self._parameters[parameter] = value
        return parameter

    def let(self, stem: str, value: Size) -> Size:
        if isinstance(value, int | Symbol):
            return value
        variable = symbol(self.name(stem), 0, highest(value))
        self.emit(Let(variable, value))
        return variable

    def share_out(self, axes: Sequence[tuple[Symbol, Size]], is_wanted: Size = 1) -> None:
        """Makes a task of each block, given each axis with its block's length. An axis is then its block's start."""
        blocks = [self.parameter("blocks", ceil_div(extent_of(axis), length)) for axis, length in axes]
        self._parameters[self._tasks] = product(blocks) * is_wanted
        for (axis, length), block in zip(axes, unflatten(self._task, blocks), strict=True):
            self.emit(Let(axis, block * length))

    def ragged(self, stem: str, axis: Symbol, length: Size) -> Size:
        """How much of the block that starts at the axis's value lies inside it."""
        extent = extent_of(axis)
        if isinstance(length, int) and (extent % length == 0 or (isinstance(extent, int) and extent <= length)):
            return minimum(length, extent) if isinstance(extent, int) else length
        return self.let(stem, minimum(length, extent - axis))

    @contextmanager
    def loop(self, variable: Symbol, step: Size = 1, is_disjoint: bool = False) -> Iterator[Symbol]:
        outer, self.block = self.block, []
        yield variable
        outer.append(For(variable, extent_of(variable), tuple(self.block), step, is_disjoint))
        self.block = outer

    @contextmanager
    def repeat(self, stem: str, times: Size, is_disjoint: bool = False) -> Iterator[Size]:
        if times == 1:
            yield 0
        else:
            with self.loop(index(stem, times), is_disjoint=is_disjoint) as variable:
                yield variable

    @contextmanager
    def producing(self, stem: str, dtype: DType, queue: LocalBuffer) -> Iterator[Tile]:
        """One pipe fills the tile inside the block. After it the next pipe may read the tile, and must `free` it."""
        tile = Tile(self.name(stem), dtype, queue)
        self.emit(Queue(Step.ALLOCATE, tile))
        yield tile
        self.emit(Queue(Step.ENQUEUE, tile), Queue(Step.DEQUEUE, tile))

    def free(self, *tiles: Tile) -> None:
        self.emit(*(Queue(Step.FREE, tile) for tile in tiles))

    def finish(self, name: str, unit: Unit) -> Phase:
        return Phase(name, unit, self._parameters, tuple(self.setup), self._task, self._tasks, tuple(self.block))
