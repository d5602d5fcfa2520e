"""Block programs: GPU kernels that are written from the view of one thread of a block.

Threads that share tiles, fragments and running totals depend on each other in ways that no loop move describes.
So a schedule may hand a stage, with the stages that are to live inside it, to a function that builds their loops
with a `BlockProgram`. That function places its own barriers. The formulas still come from the algorithm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.core.dtypes import DType
from tensorkiln.core.gpu import Gpu
from tensorkiln.core.indexing import flatten, unflatten
from tensorkiln.core.symbolic import Size, Substitution, Symbol, at_most, highest, index, product, round_up, symbol
from tensorkiln.kernel.algorithm import Monoid, Stage, Tensor, axes_of, extent_of
from tensorkiln.kernel.expr import Expr, Load, Read, transform
from tensorkiln.kernel.long_sums import Blocks, Carry, by_length
from tensorkiln.kernel.statements import Allocate, Block, Buffer, For, If, Let, LoopKind, Statement, Store
from tensorkiln.kernel.storage import Storage

WIDEST_ACCESS_BYTES = 16
"""What one thread moves in one instruction. Every buffer starts on a multiple of it."""
_LARGEST_ARGUMENT = 2**31 - 2048
"""An index below it is still printed with 32 bits."""


@dataclass(frozen=True)
class Formulas:
    """An algorithm as a block program sees it."""

    expand: Callable[[Expr], Expr]
    """Inlines the stages that are not stored."""
    storage: Mapping[Tensor, Storage]

    def resolve(self, formula: Expr) -> Expr:
        """With loads for its reads. Those of the stages inside the program are left for it to replace."""

        def load(node: Expr) -> Expr:
            is_stored = isinstance(node, Read) and node.tensor in self.storage
            return self.storage[node.tensor].load(node.indices) if isinstance(node, Read) and is_stored else node

        return transform(self.expand(formula), load)

    def destination(self, stage: Stage, position: Sequence[Size]) -> Load:
        stored = self.storage[stage]
        if stage.scatter is None:
            return Load(stage.dtype, stored.buffer, stored.offset(position))
        assert not stage.scatter.margins
        moved = Substitution(dict(zip(stage.axes, position, strict=True)))
        return Load(stage.dtype, stored.buffer, moved(stage.scatter.offset))


def with_values(formula: Expr, values: Mapping[Tensor, Expr]) -> Expr:
    """For stages of which the thread holds the one element that the formula reads."""
    return transform(formula, lambda node: values.get(node.tensor, node) if isinstance(node, Read) else node)


@dataclass(frozen=True)
class Array:
    """Registers of one thread, or shared memory. Indexing it gives a place to read or to store to."""

    buffer: Buffer
    shape: tuple[int, ...]

    @property
    def axes(self) -> tuple[Symbol, ...]:
        return axes_of(self.shape, self.buffer.name)

    def __getitem__(self, indices: Size | Sequence[Size]) -> Load:
        at = indices if isinstance(indices, Sequence) else (indices,)
        return Load(self.buffer.dtype, self.buffer, flatten(at, self.shape))

    def value(self, *indices: Size) -> Expr:
        """All that is at a place: a tuple, if the array has several planes."""
        return self.buffer.load(flatten(indices, self.shape))


class BlockProgram:
    def __init__(self, gpu: Gpu, threads: int, grid: Mapping[str, Size], grid_as_arguments: bool = False) -> None:
        """`grid` has the extents of the blocks' coordinates. The last varies fastest."""
        self.gpu, self.threads, self.tasks = gpu, threads, product(grid.values())
        self.bindings: dict[Symbol, Size] = {}
        if grid_as_arguments:
            grid = {name: self.argument(extent) for name, extent in grid.items()}
        self.task, self.thread = index("task", product(grid.values())), index("thread", threads)
        self.shared_bytes = self._shared_in_use = 0
        self._blocks: list[list[Statement]] = [[]]
        self.block = self.coordinates(self.task, grid)

    @property
    def body(self) -> Block:
        return (For(self.thread, self.threads, LoopKind.THREAD, 1, tuple(self._blocks[0])),)

    def argument(self, size: Size) -> Symbol:
        """Stands for a size that the host passes, so that the code is the same whatever that is."""
        made = symbol(f"passed.{len(self.bindings):02}", -(not at_most(0, size)) * _LARGEST_ARGUMENT, _LARGEST_ARGUMENT)
        self.bindings[made] = size
        return made

    def emit(self, *statements: Statement) -> None:
        self._blocks[-1] += statements

    def coordinates(self, position: Size, extents: Mapping[str, Size]) -> list[Size]:
        """The digits of a position, each under a name of its own, which keeps the index algebra small."""
        digits: list[Size] = []
        for (name, extent), digit in zip(extents.items(), unflatten(position, [*extents.values()]), strict=True):
            digits.append(0 if extent == 1 else index(name, extent))
            if isinstance(variable := digits[-1], Symbol):
                self.emit(Let(variable, digit))
        return digits

    def registers(self, name: str, dtype: DType, *shape: int, planes: int = 1) -> Array:
        """The C compiler keeps them in registers only if unrolling makes all their indices constant."""
        buffer = Buffer(name, dtype, planes * product(shape), is_padded=False, is_in_registers=True, planes=planes)
        self.emit(Allocate(buffer, None))
        return Array(buffer, shape)

    def shared(self, name: str, dtype: DType, *shape: int, planes: int = 1) -> Array:
        buffer = Buffer(name, dtype, planes * product(shape), is_padded=False, planes=planes)
        self.emit(Allocate(buffer, self._shared_in_use))
        self._shared_in_use += highest(round_up(buffer.size * dtype.bytes, WIDEST_ACCESS_BYTES))
        self.shared_bytes = max(self.shared_bytes, self._shared_in_use)
        assert self.shared_bytes <= self.gpu.shared_bytes, "its family underestimated the shared memory"
        return Array(buffer, shape)

    def free_shared(self) -> None:
        """Later arrays take the memory of all the earlier ones, so a barrier must come between their uses."""
        self._shared_in_use = 0

    def store(self, place: Load, value: Expr, lane: Symbol | None = None) -> None:
        """With a `lane`, one element for each of its values, as a vector."""
        store = Store(place.buffer, place.offset, value)
        self.emit(For(lane, extent_of(lane), LoopKind.VECTOR, lane.highest + 1, (store,)) if lane else store)

    def assign(self, array: Array, value: Callable[..., Expr]) -> None:
        """Set each element of some registers to `value(*its indices)`."""
        with self.unrolled(*array.axes):
            self.store(array[array.axes], value(*array.axes))

    @contextmanager
    def loop(self, variable: Symbol, kind: LoopKind = LoopKind.SERIAL) -> Iterator[None]:
        with self._collecting() as body:
            yield
        width = variable.highest + 1 if kind.is_unrolled else 1
        is_once = variable.high == 0
        self.emit(
            If((), (Let(variable, 0), *body)) if is_once else For(variable, extent_of(variable), kind, width, (*body,))
        )

    @contextmanager
    def reduction_loop(self, variable: Symbol, totals: Array, reducer: Monoid, term: Expr) -> Iterator[None]:
        """A serial loop whose body combines each of these registers with a term: in blocks, if that is a long sum."""
        with self._collecting() as plain, self.loop(variable):
            yield
            body = tuple(self._blocks[-1])

        def sweep(store: Callable[[Load, Size], Store]) -> Block:
            own = totals[totals.axes]
            with self._collecting() as stores, self.unrolled(*totals.axes):
                self.emit(store(own, own.offset))
            return tuple(stores)

        def in_blocks() -> Block:
            carry, blocks = Carry(totals.buffer.name, math.prod(totals.shape)), Blocks.of(variable, 1)
            assert blocks
            return carry.around(carry.loops(blocks, (Let(variable, blocks.position), *body), sweep), sweep)

        self.emit(*by_length(reducer, term, extent_of(variable), lambda: tuple(plain), in_blocks))

    @contextmanager
    def unrolled(self, *variables: Symbol) -> Iterator[None]:
        with ExitStack() as loops:
            for variable in variables:
                loops.enter_context(self.loop(variable, LoopKind.UNROLLED))
            yield

    @contextmanager
    def when(self, *margins: Size) -> Iterator[None]:
        """Where no margin is negative."""
        with self._collecting() as body:
            yield
        if not any(at_most(margin, -1) for margin in margins):
            self.emit(If(tuple(margin for margin in margins if not at_most(0, margin)), (*body,)))

    @contextmanager
    def _collecting(self) -> Iterator[list[Statement]]:
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()


ProgramMaker: TypeAlias = Callable[[Formulas], BlockProgram]
