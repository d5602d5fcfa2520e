"""Operands on their way into shared memory, a tile at a time and several tiles ahead of their use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.core.dtypes import DType
from tensorkiln.core.indexing import coarse_margin, is_aligned_run
from tensorkiln.core.symbolic import Size, Substitution, Symbol, highest, index
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES, BlockProgram
from tensorkiln.kernel.expr import Expr, Guard, Load, constant, guard
from tensorkiln.kernel.instructions import Word
from tensorkiln.kernel.statements import (
    AWAIT_EARLIER_KERNELS,
    Barrier,
    Block,
    For,
    If,
    Intrinsic,
    LoopKind,
    Store,
    loads_in,
)

_BANK_GROUPS = 8
"""Shared memory serves 128 bytes at once, if their pieces of 16 lie at different places modulo 128."""
_COPY_BYTES = (16, 8, 4)

Element: TypeAlias = Callable[[Size, Size, Size], Expr]
"""From a step, a line of its tile and a term to what the tile holds there."""


@dataclass(frozen=True)
class TileShape:
    """`lines` rows of a left operand, or columns of a right one, by `depth` terms."""

    dtype: DType
    lines: int
    depth: int
    is_depth_major: bool = True
    """A line's terms lie side by side. Otherwise a term's lines do."""
    neighbours: int = _BANK_GROUPS
    """How many stored rows a warp accesses at once."""

    @property
    def stored(self) -> tuple[int, int]:
        return (self.lines, self.depth) if self.is_depth_major else (self.depth, self.lines)

    @property
    def pitch(self) -> int:
        """An odd multiple of a neighbour's share of the banks, so that no two of them conflict."""
        share = _BANK_GROUPS // self.neighbours * self.piece
        return (-(-self.stored[1] // share) | 1) * share

    @property
    def piece(self) -> int:
        return WIDEST_ACCESS_BYTES // self.dtype.bytes

    @property
    def bytes(self) -> int:
        return self.stored[0] * self.pitch * self.dtype.bytes


class SharedTile:
    def __init__(self, program: BlockProgram, name: str, shape: TileShape, slots: int) -> None:
        """Step `n` has the slot `n % slots`."""
        self.name, self.shape, self._program, self._slots = name, shape, program, slots
        self._array = program.shared(name, shape.dtype, slots, shape.stored[0], shape.pitch)

    def at(self, step: Size, line: Size, term: Size) -> Load:
        return self._array[step % self._slots, *((line, term) if self.shape.is_depth_major else (term, line))]

    def fill(self, step: Size, element: Element) -> None:
        """With asynchronous copies where the source lies in memory as the tile does, and else through registers."""
        for size in _COPY_BYTES if self._program.gpu.has_warps else ():
            lanes = size // self.shape.dtype.bytes
            if lanes and self.shape.stored[1] % lanes == 0 and self._move(step, element, lanes, _copying):
                return
        self._move(step, element, min(self.shape.piece, self.shape.stored[1] & -self.shape.stored[1]), _storing)

    def _move(self, step: Size, element: Element, lanes: int, how: Callable[[Load, Expr, Symbol], Block]) -> bool:
        program, (slow, fast) = self._program, self.shape.stored
        vectors = slow * fast // lanes
        turn, lane = index(f"{self.name}.turn", -(-vectors // program.threads)), index(f"{self.name}.lane", lanes)
        vector = turn * program.threads + program.thread
        outer, inner = self._spread(vector // (fast // lanes)), vector % (fast // lanes) * lanes + lane
        line, term = (outer, inner) if self.shape.is_depth_major else (inner, outer)
        if statements := how(self.at(step, line, term), element(step, line, term), lane):
            with program.unrolled(turn), program.when(vectors - 1 - vector):
                program.emit(*statements)
        return bool(statements)

    def _spread(self, row: Size) -> Size:
        """Short rows are written several at once. Those that are as far apart as they have pieces share no bank."""
        rows, pieces = self.shape.stored[0], self.shape.stored[1] // self.shape.piece
        if pieces not in (2, 4) or rows % _BANK_GROUPS:
            return row
        together = _BANK_GROUPS // pieces
        return row // _BANK_GROUPS * _BANK_GROUPS + row % together * pieces + row % _BANK_GROUPS // together


def _storing(place: Load, value: Expr, lane: Symbol) -> Block:
    width = lane.highest + 1
    return (For(lane, width, LoopKind.VECTOR, width, (Store(place.buffer, place.offset, value),)),)


def _copying(place: Load, value: Expr, lane: Symbol) -> Block:
    """Nothing, unless each side of the guards is a run of memory or the same in all lanes."""
    width, zero, first = lane.highest + 1, constant(value.dtype, 0), Substitution({lane: 0})
    margins: list[Size] = []
    while isinstance(value, Guard):
        if (margin := coarse_margin(value.margin, lane, width)) is None:
            return ()
        if value.outside is not zero:
            then, otherwise = (_copying(place, guard(margins, side, zero), lane) for side in value.children)
            return (If((margin,), then, otherwise),) if then and otherwise else ()
        value, margins = value.inside, [*margins, margin]
    source = value.first_load if isinstance(value, Word) else value
    if isinstance(source, Load) and is_aligned_run(source.offset, lane, width, value.dtype.bytes // source.dtype.bytes):
        places = tuple(Load(each.dtype, each.buffer, first(each.offset)) for each in (place, source))
        return (Intrinsic("copy", (width * value.dtype.bytes,), places, tuple(margins)),)
    is_filling = all(load.offset == 0 for load in loads_in(value)) and lane not in value.symbols
    return _storing(place, guard(margins, value, zero), lane) if is_filling else ()


def slots_for(steps: Size, stages: int) -> int:
    return max(min(stages, highest(steps)), 1)


class Pipeline:
    """A loop over steps, in which the tiles of the next `stages - 1` are on their way while one's are used."""

    def __init__(self, program: BlockProgram, steps: Size, stages: int) -> None:
        self._program, self._steps, self._stages = program, steps, stages
        self._ahead = slots_for(steps, stages - 1)
        self._tiles: list[tuple[SharedTile, Element]] = []

    def tile(self, name: str, shape: TileShape, element: Element) -> SharedTile:
        self._tiles.append((SharedTile(self._program, name, shape, slots_for(self._steps, self._stages)), element))
        return self._tiles[-1][0]

    def start(self, once: Sequence[tuple[SharedTile, Element]] = ()) -> None:
        """Ask for the first tiles, and for those that all steps use. Weights need not wait for the kernel before."""
        program, step = self._program, index("first", self._ahead)

        def is_constant(tile: SharedTile, element: Element) -> bool:
            sample = element(step, index("line", tile.shape.lines), index("term", tile.shape.depth))
            return all(load.buffer.is_constant for load in loads_in(sample))

        weights = [each for each in self._tiles if is_constant(*each)]
        with program.unrolled(step):
            self._fetch(step, weights)
        program.emit(AWAIT_EARLIER_KERNELS)
        for tile, element in once:
            tile.fill(0, element)
        with program.unrolled(step):
            self._fetch(step, [each for each in self._tiles if each not in weights])
            self._tell("commit_copies")

    @contextmanager
    def loop(self, step: Symbol) -> Iterator[None]:
        """One barrier in each step shows all threads its tiles, and frees the slot of the step before."""
        with self._program.loop(step):
            self._tell("await_copies", self._ahead - 1)
            self._program.emit(Barrier())
            self._fetch(step + self._ahead, self._tiles)
            self._tell("commit_copies")
            yield

    def release(self) -> None:
        """Gives the tiles' memory to what follows the loop."""
        self._tell("await_copies", 0)
        self._program.emit(Barrier())
        self._program.free_shared()

    def _fetch(self, step: Size, tiles: Sequence[tuple[SharedTile, Element]]) -> None:
        with self._program.when(self._steps - 1 - step):
            # Under this name it is known to be a step, so the last tile needs a guard only if it is ragged.
            (known,) = self._program.coordinates(step, {"fetched": self._steps})
            for tile, element in tiles:
                tile.fill(known, element)

    def _tell(self, name: str, *numbers: int) -> None:
        if self._program.gpu.has_warps:
            self._program.emit(Intrinsic(name, numbers))
