"""Reductions along rows, as in a softmax or a norm: a group of threads shares each row, and keeps its totals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tensorkiln.core.gpu import Gpu
from tensorkiln.core.indexing import is_static
from tensorkiln.core.symbolic import Size, Symbol, ceil_div, index, minimum
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of
from tensorkiln.kernel.block_program import BlockProgram, Formulas, with_values
from tensorkiln.kernel.expr import Expr, substitute
from tensorkiln.kernel.matrix_instructions import LANES
from tensorkiln.kernel.statements import AWAIT_EARLIER_KERNELS, LoopKind
from tensorkiln.kernel.threads import MOST_THREADS
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.gpu.exchange import all_reduce, preloaded
from tensorkiln.schedules.gpu.products import digits, extent

_MOST_HELD = 32
"""If a thread has no more of a row than this, it loads them once, into registers."""
_BLOCK_THREADS = 128


@dataclass(frozen=True)
class _Sweep:
    """A group's pass over some axes. Each thread takes a vector in each turn."""

    turn: Symbol
    lane: Symbol
    position: dict[Symbol, Size]
    """Past the end it is that of the last vector, so that loads need no branch."""
    margin: Size

    @property
    def is_held(self) -> bool:
        """Whether a thread's share fits its registers."""
        return isinstance(self.turn.high, int) and (self.turn.highest + 1) * (self.lane.highest + 1) <= _MOST_HELD

    @property
    def kind(self) -> LoopKind:
        return LoopKind.UNROLLED if self.is_held else LoopKind.SERIAL


@dataclass(frozen=True)
class Rows:
    """The first `count` axes of `out` number the rows. Each of `scalars` has one element for each, producers first."""

    out: Stage
    count: int
    scalars: Sequence[Stage]
    gpu: Gpu
    scale: float
    """Of the number of elements that a thread takes."""

    def program(self, formulas: Formulas) -> BlockProgram:
        row_axes, stages = self.out.axes[: self.count], (*self.scalars, self.out)
        rows, group = extent(row_axes), self._group()
        together = max(_BLOCK_THREADS // group, 1)
        while together > 1 and together * group > LANES and blocks(sized(rows), together) < self.gpu.multiprocessors:
            together //= 2
        program = BlockProgram(self.gpu, together * group, {"rows": ceil_div(rows, together)})
        within, member = program.coordinates(program.thread, {"row": together, "member": group})
        own = program.block[0] * together + within
        row = list(digits(row_axes, minimum(own, rows - 1)).values())
        sweeps = [self._sweep(stage.reduced or stage.axes[self.count :], group, member) for stage in stages]
        values = [
            formulas.resolve(substitute(stage.body, self._position(stage, row, sweep)))
            for stage, sweep in zip(stages, sweeps, strict=True)
        ]
        values = _preloaded(program, values, sweeps, only_weights=True)
        program.emit(AWAIT_EARLIER_KERNELS)
        values = _preloaded(program, values, sweeps, only_weights=False)

        known: dict[Tensor, Expr] = {}
        for stage, sweep, value in zip(self.scalars, sweeps, values, strict=False):
            known[stage] = self._scalar(program, stage, sweep, with_values(value, known), group)
        sweep, at = sweeps[-1], self._position(self.out, row, sweeps[-1])
        with program.loop(sweep.turn, sweep.kind), program.when(rows - 1 - own, sweep.margin):
            place = formulas.destination(self.out, [at[axis] for axis in self.out.axes])
            program.store(place, with_values(values[-1], known), sweep.lane)
        return program

    def _scalar(self, program: BlockProgram, stage: Stage, sweep: _Sweep, value: Expr, group: int) -> Expr:
        result = program.registers(stage.name, stage.dtype, planes=stage.planes)
        if (reducer := stage.reducer) is None:
            program.store(result[()], value)
            return result.value()
        parts = program.registers(f"{stage.name}.parts", stage.dtype, sweep.lane.highest + 1, planes=stage.planes)
        program.assign(parts, lambda _: reducer.identity(stage.dtype))
        turns = (
            program.unrolled(sweep.turn) if sweep.is_held else program.reduction_loop(sweep.turn, parts, reducer, value)
        )
        with turns, program.when(sweep.margin):
            program.store(parts[sweep.lane], reducer.extend(parts.value(sweep.lane), value), sweep.lane)
        terms = [parts.value(n) for n in range(parts.shape[0])]
        program.store(result[()], reduce(reducer.combine, terms))
        all_reduce(program, reducer, result, group)
        return result.value()

    def _position(self, stage: Stage, row: Sequence[Size], sweep: _Sweep) -> dict[Symbol, Size]:
        return dict.fromkeys(stage.axes, 0) | dict(zip(stage.axes, row, strict=False)) | sweep.position

    def _group(self) -> int:
        """A vector for each thread if the rows are too few to fill the GPU, and else as many as its registers hold."""
        lengths, rows = [extent(stage.reduced) for stage in self.scalars], sized(extent(self.out.axes[: self.count]))
        if rows < self.gpu.multiprocessors and not is_static(lengths):
            return MOST_THREADS
        length, is_full = max(map(sized, lengths)), rows >= 16 * self.gpu.multiprocessors
        threads = blocks(length, max(round((24 if is_full else 8) * self.scale), 1))
        return min(1 << (threads - 1).bit_length(), MOST_THREADS)

    def _sweep(self, axes: Sequence[Symbol], group: int, member: Size) -> _Sweep:
        lanes = next(n for n in (4, 2, 1) if n == 1 or (axes and extent_of(axes[-1]) % n == 0))
        vectors = extent(axes) // lanes
        turn, lane = index("turn", ceil_div(vectors, group)), index("lane", lanes)
        vector = turn * group + member
        return _Sweep(turn, lane, digits(axes, minimum(vector, vectors - 1) * lanes + lane), vectors - 1 - vector)


def _preloaded(
    program: BlockProgram, values: Sequence[Expr], sweeps: Sequence[_Sweep], only_weights: bool
) -> list[Expr]:
    """Sweeps of one length have the same positions, so what several of them read is loaded once."""
    result = list(values)
    for axes in dict.fromkeys((sweep.turn, sweep.lane) for sweep in sweeps if sweep.is_held):
        alike = [n for n, sweep in enumerate(sweeps) if (sweep.turn, sweep.lane) == axes]
        for n, value in zip(alike, preloaded(program, [values[n] for n in alike], axes, only_weights), strict=True):
            result[n] = value
    return result
