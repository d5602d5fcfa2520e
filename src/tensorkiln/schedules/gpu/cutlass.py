"""Products and convolutions by CUTLASS: a block program in which one call makes a tile's sums, and the group's own
formula finishes them.

NVRTC takes seconds for each such kernel. So there are few tilings, and the program takes its extents and strides as
arguments: layers that differ only in those print the same text, and share one kernel.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import reduce

from tensorkiln.core.dtypes import F16, F32, I32, U8
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import (
    Size,
    Symbol,
    at_most,
    ceil_div,
    index,
    minimum,
    product,
    round_up,
    symbols_of,
)
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, define, extent_of
from tensorkiln.kernel.block_program import Array, BlockProgram, Formulas, with_values
from tensorkiln.kernel.expr import Expr, Load, substitute, transform
from tensorkiln.kernel.matrix_instructions import LANES
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.kernel.statements import AWAIT_EARLIER_KERNELS, Fetch, Intrinsic
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.family import Epilogue
from tensorkiln.schedules.gpu.blocks import Blocks
from tensorkiln.schedules.gpu.costs import BlockWork
from tensorkiln.schedules.gpu.cutlass_layers import Factor, Layer
from tensorkiln.schedules.gpu.tilings import ProductWorkload, Tiling
from tensorkiln.schedules.gpu.workloads import TiledFamily

_TILES = {
    F16: ((64, 64, 32, 2, 2), (128, 64, 32, 2, 2), (128, 128, 32, 2, 2), (256, 128, 32, 4, 2)),
    F32: ((32, 64, 8, 1, 2), (64, 64, 8, 2, 2), (128, 64, 8, 4, 1), (128, 128, 8, 4, 2)),
}
"""By the operands' type: a block's rows, columns and depth, and its warps down and across."""
_STAGES = 4, 3
"""The first that fits in the shared memory."""
_SKEW = 4
"""The most that CUTLASS adds to the lines of a float32 tile, to spread its transposing stores over the banks."""
_WIDEST_RUN = 4
"""Of the sums that CUTLASS's epilogue gives a thread from tensor cores. From multiply-adds it gives single ones."""
_FINISHED_TOGETHER = 16
"""So many results load what they need before any is stored, since a load cannot pass a store that might alias it."""


@dataclass(frozen=True)
class CutlassWorkload(ProductWorkload):
    """Its `depth` is that of one tap. Each tap takes whole tiles of terms, and so does each part of a split."""

    taps: int

    def tilings(self) -> Iterator[Tiling]:
        for rows, columns, depth, down, across in _TILES[self.instruction.operand]:
            tilings = (Tiling(rows, columns, depth, down, across, 1, stages, 1) for stages in _STAGES)
            tiling = next((x for x in tilings if self.shared_bytes(x) <= self.gpu.shared_bytes), None)
            if tiling:
                steps, whole = blocks(self.depth, depth), replace(self, depth=self.taps * self.depth)
                for splits in whole.splits(self.blocks(tiling)) if self.has_fixed_depth else (1,):
                    if (splits - 1) * blocks(steps, splits) < steps:
                        yield replace(tiling, splits=splits)

    def shared_bytes(self, tiling: Tiling) -> int:
        """The epilogue takes less than the tiles. The prelude asserts both."""
        operand = self.instruction.operand
        lines = tiling.rows + tiling.columns + 2 * _SKEW * (operand == F32)
        return tiling.stages * lines * tiling.depth * operand.bytes

    def block_work(self, tiling: Tiling) -> BlockWork:
        padded = replace(self, depth=self.taps * tiling.depth * blocks(self.depth, tiling.depth))
        return replace(ProductWorkload.block_work(padded, tiling), shared_bytes=self.shared_bytes(tiling))


@dataclass(frozen=True)
class Cutlass(TiledFamily[Tiling]):
    name = "cutlass"
    is_preferred = True
    workload: CutlassWorkload
    layer: Layer

    @staticmethod
    def of(target: Target, epilogue: Epilogue, layer: Layer) -> Cutlass:
        batch, rows, columns = layer.extents
        sizes = sized(batch), sized(rows), sized(columns), sized(layer.depth)
        orders = layer.left.is_depth_major, layer.right.is_depth_major
        details = orders, F32.bytes, isinstance(layer.depth, int), sized(product(map(extent_of, layer.taps)))
        workload = CutlassWorkload(target.gpu, layer.instruction, *sizes, *details)
        return Cutlass(target, epilogue, workload, batch, rows, layer)

    def schedule(self, config: Tiling) -> Schedule:
        """With split-K, CUTLASS stores each part's sums, and a plain kernel adds them and does the epilogue."""
        layer, parts = self.layer, config.splits
        sums = layer.sums(parts, round_up(ceil_div(layer.depth, parts), config.depth))
        axes = sums.axes[1:]
        if parts == 1:
            out = tiled = self.epilogue.after(sums, layer.position(*axes))
        else:
            tiled = define("parts", sums.axes, sums[sums.axes])
            total = define("total", axes, reduce(operator.add, (tiled[n, *axes] for n in range(parts))))
            out = self.epilogue.joined(total, layer.position(*axes))
        s, kernel = Schedule(out), _Kernel(self, config, sums, tiled)
        s.compute_by(tiled, kernel.program, [sums])
        for factor in (layer.left, layer.right):
            if factor.is_copied:
                s.compute_root(factor.stage)
            elif factor.layout:
                s.store_as(*factor.layout)
        return Blocks(self.target, self.epilogue, sums).completed(s, {}, {tiled, sums}, 1.0)


@dataclass(frozen=True)
class _Kernel:
    """Stores `out`, which reads `sums` element for element."""

    family: Cutlass
    tiling: Tiling
    sums: Stage
    out: Stage

    @property
    def lanes(self) -> int:
        layer = self.family.layer
        widest = _WIDEST_RUN if layer.instruction.uses_tensor_cores else 1
        return next(n for n in (4, 2, 1) if n <= widest and layer.extents[-1] % n == 0)

    @property
    def dimensions(self) -> set[Symbol]:
        return {symbol for size in (*self.sums.shape, self.family.layer.depth) for symbol in symbols_of(size)}

    def program(self, formulas: Formulas) -> BlockProgram:
        layer, tiling, lanes = self.family.layer, self.tiling, self.lanes
        parts, batches, height, width = self.sums.shape
        bands, panels = ceil_div(height, tiling.rows), ceil_div(width, tiling.columns)
        grid = {"part": parts, "batch": batches, "band": bands, "panel": panels}
        general = {name: size for name, size in grid.items() if size != 1 or name in ("band", "panel")}
        program = BlockProgram(self.family.target.gpu, LANES * tiling.warps, general, grid_as_arguments=True)
        at = dict(zip(general, program.block, strict=True))
        part, batch = at.get("part", 0), at.get("batch", 0)

        vectors = tiling.rows * tiling.columns // (program.threads * lanes)
        totals, places = program.registers("sums", F32, vectors, lanes), program.registers("places", I32, vectors, 2)
        shared_bytes = self.family.workload.shared_bytes(tiling)
        shared = program.shared("tiles", U8, shared_bytes)
        terms: Size = program.argument(layer.depth)
        first: Size = 0
        if parts != 1:
            length = layer.alignment * program.argument(extent_of(self.sums.reduced[-1]) // layer.alignment)
            terms, first = minimum(terms - part * length, length), part * length
        operands = (self._start(program, formulas, factor, batch, first) for factor in (layer.left, layer.right))
        call, tile = layer.call(formulas), (tiling.rows, tiling.columns, tiling.depth, *tiling.warp_tile, tiling.stages)
        constants = 8 * layer.instruction.operand.bytes, layer.alignment, lanes, *tile, shared_bytes, *call.constants
        sizes = at["band"] * tiling.rows, at["panel"] * tiling.columns, terms, *map(program.argument, call.sizes)
        memory = totals[0, 0], places[0, 0], shared[0], *operands
        program.emit(AWAIT_EARLIER_KERNELS, Intrinsic(layer.function, constants, memory, sizes=sizes))
        self._finish(program, formulas, part, batch, totals, places)
        return program

    def _start(self, program: BlockProgram, formulas: Formulas, factor: Factor, batch: Size, first: Size) -> Load:
        """Of its first line, from the term `first` on."""
        own, *lines, term = factor.stage.axes
        start = {own: batch if own.high != 0 else 0, term: first}
        fixed = dict.fromkeys((*lines, *(axis for axis, at in start.items() if at == 0)), 0)
        place = factor.place(formulas).at(fixed)
        return _Strides(program, [*start], self.dimensions).of_place(place).at(start)

    def _finish(
        self, program: BlockProgram, formulas: Formulas, part: Size, batch: Size, totals: Array, places: Array
    ) -> None:
        """`places` has the row of each vector of `totals`, and its number in that row."""
        (vectors, lanes), (*outer, column) = totals.shape, self.sums.axes
        piece, lane = index("piece", extent_of(column) // lanes), index("lane", lanes)
        position = (*outer, piece * lanes + lane)
        height, width = program.argument(extent_of(outer[-1])), program.argument(extent_of(piece))
        together = min(_FINISHED_TOGETHER // lanes, vectors)
        turn, member = index("turn", vectors // together), index("member", together)
        vector, results = turn * together + member, program.registers("results", self.out.dtype, together, lanes)
        value = with_values(formulas.resolve(self.out.at(position)), {self.sums: totals[vector, lane]})
        strides = _Strides(program, outer, self.dimensions, lanes)
        value, place = strides.of_loads(value), strides.of_place(formulas.destination(self.out, position))

        def fetch(height: Size, width: Size) -> dict[Symbol, Size]:
            """Where the vector is, clamped to these extents."""
            row, number = index("row", height), index("number", width)
            program.emit(Fetch(row, places[vector, 0]), Fetch(number, places[vector, 1]))
            return dict(zip((*outer, piece), (part, batch, row, number), strict=True))

        with program.unrolled(turn):
            # Past an edge it reads the last element, so that its loads need no branch.
            with program.unrolled(member):
                program.store(results[member, lane], substitute(value, fetch(height, width)), lane)
            with program.unrolled(member):
                at = fetch(height + 1, width + 1)
                with program.when(height - 1 - at[outer[-1]], width - 1 - at[piece]):
                    program.store(place.at(at), results[member, lane], lane)


@dataclass(frozen=True)
class _Strides:
    """Makes arguments of the steady strides along some axes, at which a kernel loads and stores."""

    program: BlockProgram
    axes: Sequence[Symbol]
    dimensions: Set[Symbol]
    """What the host knows. A stride that depends on anything else stays as it is."""
    lanes: int = 1
    """A stride that keeps such vectors aligned is still seen to."""
    _made: dict[tuple[Symbol, Size], Size] = field(default_factory=dict)

    def of_loads(self, formula: Expr) -> Expr:
        return transform(formula, lambda node: self.of_place(node) if isinstance(node, Load) else node)

    def of_place(self, place: Load) -> Load:
        offset = place.offset
        for axis in (axis for axis in self.axes if axis.high != 0):
            stride = stride_along(offset, axis)
            if stride is not None and stride != 0 and at_most(0, stride) and symbols_of(stride) <= self.dimensions:
                if (axis, stride) not in self._made:
                    unit = self.lanes if stride % self.lanes == 0 else 1
                    self._made[axis, stride] = unit * self.program.argument(stride // unit)
                offset += (self._made[axis, stride] - stride) * axis
        return Load(place.dtype, place.buffer, offset)
