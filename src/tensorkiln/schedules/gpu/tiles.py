"""Contractions on a GPU: a block stages tiles of both operands in shared memory, and each warp sums a part of them.

Rows, columns and terms are each cut into whole tiles, with zeros past the edges. When the result has too few tiles
to fill the GPU, the terms are shared out as well: among a block's warps (slices), and among blocks (split-K).
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

from tensorkiln.core.gpu import Gpu
from tensorkiln.core.symbolic import Shape, Size, ceil_div, index, round_up, symbols_of
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, define
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES, BlockProgram, Formulas
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import Expr, Read, guard, substitute, transform
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.matrix_instructions import LANES
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.gpu.epilogues import Corner, TileWriter
from tensorkiln.schedules.gpu.fragments import Accumulators, Warp
from tensorkiln.schedules.gpu.products import Contraction, as_operand, digits, inlined, runs_along_lines
from tensorkiln.schedules.gpu.staging import Pipeline
from tensorkiln.schedules.gpu.tilings import ProductWorkload, Tiling

_LONGEST_RUN = 8


@dataclass(frozen=True, eq=False)
class Tiled:
    """A contraction, with `consumer`, a stage that reads its total element for element."""

    consumer: Stage
    contraction: Contraction
    gpu: Gpu
    is_depth_major: tuple[bool, bool]
    """The tile of each operand."""
    layouts: Mapping[Tensor, Layout]

    @staticmethod
    def of(consumer: Stage, product: Contraction, gpu: Gpu) -> Tiled:
        """Tiles lie as their operands do in memory, except that `ldmatrix` transposes only elements of 16 bits."""
        total, layouts = product.total, _weights_layouts(product)
        can_transpose = not product.instruction.uses_tensor_cores or product.instruction.operand.bytes == 2
        left, right = (
            can_transpose and runs_along_lines(inlined(total, factor), lines, total.reduced)
            for factor, lines in ((product.left, product.roles.rows), (product.right, product.roles.columns))
        )
        return Tiled(consumer, product, gpu, (not left, not right or bool(layouts)), layouts)

    @property
    def workload(self) -> ProductWorkload:
        extents = self.contraction.extents
        details = self.is_depth_major, self.consumer.dtype.bytes, isinstance(extents[-1], int)
        batch, rows, columns, depth = map(sized, extents)
        return ProductWorkload(self.gpu, self.contraction.instruction, batch, rows, columns, depth, *details)

    def split(self, tiling: Tiling) -> tuple[Stage, Tiled]:
        """What takes the consumer's place, and the contraction to tile. With split-K, that stores each part's sums."""
        if tiling.splits == 1:
            return self.consumer, self
        whole, total, depth = self.contraction, self.contraction.total, self.contraction.extents[-1]
        length = round_up(ceil_div(depth, tiling.splits), tiling.depth)
        part, term = index("part", tiling.splits), index("term", length)
        moved, margin = digits(total.reduced, part * length + term), depth - 1 - part * length - term
        left, right = (guard([margin], substitute(factor, moved), 0) for factor in (whole.left, whole.right))
        axes = (part, *total.axes)
        sums = define("sums", axes, Reduction(Reducer.SUM, (term,), whole.instruction.times(left, right)))
        parts = define("parts", axes, sums[axes])
        added = reduce(operator.add, (parts[n, *self.consumer.axes] for n in range(tiling.splits)))
        consumer = replace(
            self.consumer, body=transform(self.consumer.body, lambda x: added if x is total[self.consumer.axes] else x)
        )
        roles = replace(whole.roles, axes=axes, batch=(part, *whole.roles.batch))
        return consumer, replace(
            self, consumer=parts, contraction=Contraction(sums, roles, left, right, whole.instruction)
        )

    def schedule(self, s: Schedule, tiling: Tiling) -> None:
        s.compute_by(self.consumer, lambda formulas: self._program(formulas, tiling), [self.contraction.total])
        for tensor, layout in self.layouts.items():
            s.store_as(tensor, layout)

    def _program(self, formulas: Formulas, tiling: Tiling) -> BlockProgram:
        product, roles, instruction = self.contraction, self.contraction.roles, self.contraction.instruction
        batches, height, width, depth = product.extents
        grid = {"batch": batches, "band": ceil_div(height, tiling.rows), "panel": ceil_div(width, tiling.columns)}
        program = BlockProgram(self.gpu, LANES * tiling.warps, grid)
        batch, band, panel = program.block
        team = {"slice": tiling.slices, "down": tiling.warps_down, "across": tiling.warps_across, "lane": LANES}
        part, down, across, lane = program.coordinates(program.thread, team)
        warp, (warp_rows, warp_columns) = Warp(program, instruction, lane), tiling.warp_tile
        sums = Accumulators(warp, "sums", warp_rows, warp_columns, self._run(warp_columns))

        def operand(factor: Expr, position: Shape, margin: Size, step: Size, term: Size) -> Expr:
            at = step * tiling.depth + term
            moved = dict(zip(roles.axes, position, strict=True)) | digits(product.total.reduced, at)
            return as_operand(
                guard([margin, depth - 1 - at], formulas.resolve(substitute(factor, moved)), 0), instruction
            )

        def left(step: Size, line: Size, term: Size) -> Expr:
            row = band * tiling.rows + line
            return operand(product.left, roles.position(batch, row, 0), height - 1 - row, step, term)

        def right(step: Size, line: Size, term: Size) -> Expr:
            column = panel * tiling.columns + sums.column_in(line)
            return operand(product.right, roles.position(batch, 0, column), width - 1 - column, step, term)

        step = index("step", ceil_div(depth, tiling.depth))
        pipeline = Pipeline(program, step.high + 1, tiling.stages)
        left_shape, right_shape = tiling.tile_shapes(instruction, self.is_depth_major)
        lefts, rights = pipeline.tile("left", left_shape, left), pipeline.tile("right", right_shape, right)
        corner = Corner(batch, band * tiling.rows + down * warp_rows, panel * tiling.columns + across * warp_columns)
        writer = TileWriter(formulas, self.consumer, product.total, roles, sums, corner, tiling.slices)
        pipeline.start()
        writer.preload()
        turn = index("turn", tiling.depth // (tiling.slices * instruction.depth))
        kind = LoopKind.UNROLLED if instruction.uses_tensor_cores else LoopKind.SERIAL
        with pipeline.loop(step), program.loop(turn, kind):
            term = (turn * tiling.slices + part) * instruction.depth
            sums.add_product(
                warp.load_left(lefts, step, down * warp_rows, warp_rows, term),
                warp.load_right(rights, step, across * warp_columns, warp_columns, term),
            )
        writer.write(pipeline)
        return program

    def _run(self, warp_columns: int) -> int | None:
        """Enough for the widest store. Dealing out the columns is free only when each is a row of its tile."""
        instruction = self.contraction.instruction
        own = warp_columns // instruction.columns * instruction.adjacent_columns
        wanted = min(WIDEST_ACCESS_BYTES // self.consumer.dtype.bytes, own, _LONGEST_RUN)
        return max(wanted, instruction.adjacent_columns) if self.is_depth_major[1] else None


def _weights_layouts(product: Contraction) -> dict[Tensor, Layout]:
    """A right operand that is a constant is stored with each column's terms side by side, as its tiles are."""
    read = inlined(product.total, product.right).body
    read = read.operands[0] if isinstance(read, Builtin) else read
    if not (isinstance(read, Read) and read.tensor.is_constant):
        return {}
    is_term = [not symbols_of(at).isdisjoint(product.total.reduced) for at in read.indices]
    order = tuple(sorted(range(len(is_term)), key=is_term.__getitem__))
    return {read.tensor: Layout(order, order[-1], 1)} if any(is_term) else {}
