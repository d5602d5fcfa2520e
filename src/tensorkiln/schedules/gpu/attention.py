"""Flash attention: a block takes some queries past all the keys, a tile at a time, and stores no score.

The softmax is online. Each row keeps its peak so far, and rescales its total and its mixture whenever that rises.
With few queries, a block's warps also take slices of each tile of keys, and merge their results at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from tensorkiln.core.dtypes import U32
from tensorkiln.core.symbolic import Shape, Size, Symbol, ceil_div, index, minimum, round_up
from tensorkiln.core.target import Target
from tensorkiln.kernel import maths
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, axes_of, tensors_behind
from tensorkiln.kernel.attention_stages import AttentionStages
from tensorkiln.kernel.block_program import Array, BlockProgram, Formulas, with_values
from tensorkiln.kernel.builtins import pair_of_halves, rough_exp2
from tensorkiln.kernel.expr import Expr, constant, equal, guard, select
from tensorkiln.kernel.matrix_instructions import LANES
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.kernel.statements import Barrier, LoopKind
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.family import Epilogue
from tensorkiln.schedules.gpu.attention_tilings import STAGES, AttentionTiling, AttentionWorkload
from tensorkiln.schedules.gpu.epilogues import Corner, TileWriter
from tensorkiln.schedules.gpu.exchange import all_reduce, preloaded
from tensorkiln.schedules.gpu.fragments import Accumulators, Warp
from tensorkiln.schedules.gpu.products import Roles, as_operand, extent, instruction_for, runs_along_lines
from tensorkiln.schedules.gpu.staging import Pipeline, SharedTile
from tensorkiln.schedules.gpu.workloads import TiledFamily, best_tilings


@dataclass(frozen=True)
class FlashAttention(TiledFamily[AttentionTiling], AttentionStages):
    name = "flash"
    workload: AttentionWorkload
    roles: Roles

    @staticmethod
    def of(target: Target, epilogue: Epilogue, stages: AttentionStages) -> FlashAttention | None:
        """None unless a query and a value are short enough for a block."""
        queries, keys, values, result = stages.queries, stages.keys, stages.values, stages.result
        if not all(isinstance(x.shape[-1], int) and x.shape[-1] for x in (queries, values)):
            return None
        roles, accesses = _roles(keys, values, result), [Access(x) for x in (queries, keys, values)]
        instruction = instruction_for([each.body for each in accesses], target.gpu)
        batch, rows, length = extent(roles.batch), extent(roles.rows), keys.shape[-1]
        lines_and_terms = queries.axes[-2:], keys.axes[:-3:-1], values.axes[:-3:-1]
        is_depth_major = tuple(
            not runs_along_lines(access, [line], [term])
            for access, (line, term) in zip(accesses, lines_and_terms, strict=True)
        )
        depth = sized(round_up(queries.shape[-1], instruction.depth))
        sizes = sized(batch), sized(rows), sized(length), depth, sized(values.shape[-1])
        workload = AttentionWorkload(target.gpu, instruction, *sizes, is_depth_major, isinstance(length, int))
        if not best_tilings(workload):
            return None
        return FlashAttention(target, epilogue, workload, batch, rows, roles, **vars(stages))

    def schedule(self, config: AttentionTiling) -> Schedule:
        out = self.epilogue.after(self.result)
        s, operands = Schedule(out), set(tensors_behind(self.queries, self.keys, self.values))
        totals = [x for x in tensors_behind(self.result) if isinstance(x, Stage) and x.reducer and x not in operands]
        inside = [*totals, self.scale, self.result]
        s.compute_by(out, lambda formulas: _Attending(self, formulas, config).write(out), inside)
        return s


def _roles(keys: Stage, values: Stage, result: Stage) -> Roles:
    """Heads that share their keys and values are rows of one product, so those are read once."""
    *heads, query, feature = result.axes
    batch = {axis for x in (keys, values) for axis, size in zip(heads, x.shape[:-2], strict=False) if size != 1}
    rows = tuple(axis for axis in (*heads, query) if axis not in batch)
    return Roles(result.axes, tuple(axis for axis in heads if axis in batch), rows, (feature,))


class _Attending:
    """Builds the program."""

    def __init__(self, family: FlashAttention, formulas: Formulas, tiling: AttentionTiling) -> None:
        self._family, self._formulas, self._tiling = family, formulas, tiling
        self._instruction, roles = family.workload.instruction, family.roles
        self._height, self._length, self._width = extent(roles.rows), family.scores.shape[-1], extent(roles.columns)
        bands, panels = ceil_div(self._height, tiling.queries), ceil_div(self._width, tiling.features)
        program = BlockProgram(
            family.target.gpu, LANES * tiling.warps, {"batch": extent(roles.batch), "band": bands, "panel": panels}
        )
        self._program, (self._batch, band, panel) = program, program.block
        team = {"slice": tiling.slices, "down": tiling.warps_down, "lane": LANES}
        part, down, lane = program.coordinates(program.thread, team)
        self._warp = Warp(program, self._instruction, lane)
        self._own_queries, self._own_keys = tiling.warp_tile
        self._first_query, self._first_feature = band * tiling.queries, panel * tiling.features
        self._query, self._key = down * self._own_queries, part * self._own_keys
        """The warp's first, within the block's tiles."""
        self._mixed = Accumulators(self._warp, "mixed", self._own_queries, tiling.features)
        self._peaks, self._totals = (self._for_each_row(name) for name in ("peaks", "totals"))
        self._lanes_in_row = self._instruction.columns // self._instruction.adjacent_columns

    def write(self, out: Stage) -> BlockProgram:
        program, family, tiling = self._program, self._family, self._tiling
        step = index("step", ceil_div(self._length, tiling.keys))
        pipeline = Pipeline(program, step.high + 1, STAGES)
        query_shape, key_shape, value_shape, _ = family.workload.tile_shapes(tiling)
        queries = SharedTile(program, "queries", query_shape, 1)
        keys = pipeline.tile("keys", key_shape, self._key_at)
        values = pipeline.tile("values", value_shape, self._value_at)
        program.assign(self._peaks, lambda _: constant(family.scores.dtype, -math.inf))
        program.assign(self._totals, lambda _: constant(family.scores.dtype, 0))
        pipeline.start(once=[(queries, self._query_at)])
        with pipeline.loop(step):
            scores = Accumulators(self._warp, "scores", self._own_queries, self._own_keys)
            adjust = self._preload_adjustments(scores, step)
            self._multiply(scores, queries, keys, step)
            adjust()
            self._exponentiate(scores)
            self._mix(scores, values, step)
        self._normalize()
        corner = Corner(self._batch, self._first_query + self._query, self._first_feature)
        TileWriter(self._formulas, out, family.result, family.roles, self._mixed, corner, tiling.slices).write(pipeline)
        return program

    def _for_each_row(self, name: str) -> Array:
        return self._program.registers(name, self._instruction.accumulator, self._mixed.own_rows)

    def _operand(self, tensor: Tensor, row: Size, last: Shape, *margins: Size) -> Expr:
        heads = self._family.roles.position(self._batch, row, 0)[:-2]
        at = [0 if size == 1 else head for head, size in zip(heads, tensor.shape[:-2], strict=False)]
        return as_operand(guard(margins, self._formulas.resolve(tensor[*at, *last]), 0), self._instruction)

    def _query_at(self, _: Size, line: Size, term: Size) -> Expr:
        queries, row = self._family.queries, self._first_query + line
        query = self._family.roles.position(self._batch, row, 0)[-2]
        return self._operand(queries, row, (query, term), self._height - 1 - row, queries.shape[-1] - 1 - term)

    def _key_at(self, step: Size, line: Size, term: Size) -> Expr:
        keys, key = self._family.keys, step * self._tiling.keys + line
        return self._operand(keys, 0, (term, key), self._length - 1 - key, keys.shape[-2] - 1 - term)

    def _value_at(self, step: Size, line: Size, term: Size) -> Expr:
        key, feature = step * self._tiling.keys + term, self._first_feature + line
        return self._operand(self._family.values, 0, (key, feature), self._length - 1 - key, self._width - 1 - feature)

    def _along(self, depth: int) -> tuple[Symbol, LoopKind]:
        kind = LoopKind.UNROLLED if self._instruction.uses_tensor_cores else LoopKind.SERIAL
        return index("turn", depth // self._instruction.depth), kind

    def _multiply(self, scores: Accumulators, queries: SharedTile, keys: SharedTile, step: Size) -> None:
        warp, (turn, kind) = self._warp, self._along(self._family.workload.depth)
        with self._program.loop(turn, kind):
            term = turn * self._instruction.depth
            left = warp.load_left(queries, 0, self._query, self._own_queries, term)
            scores.add_product(left, warp.load_right(keys, step, self._key, self._own_keys, term))

    def _preload_adjustments(self, scores: Accumulators, step: Size) -> Callable[[], None]:
        """Starts to load the masks. What it returns turns the scores into logits."""
        family, adjacent = self._family, self._instruction.adjacent_columns
        lanes = adjacent if self._length % adjacent == 0 else 1
        row, vector, lane = axes_of({"own_row": scores.own_rows, "own_keys": scores.own_columns // lanes, "key": lanes})
        query = minimum(self._first_query + self._query + scores.row_of(row), self._height - 1)
        first = (step * self._tiling.keys + self._key + scores.column_of(vector * lanes)) // lanes
        last = self._length // lanes - 1
        position = (*family.roles.position(self._batch, query, 0)[:-1], minimum(first, last) * lanes + lane)
        (logit,) = preloaded(self._program, [self._formulas.resolve(family.logits[position])], (row, vector, lane))
        score = scores.own(row, vector * lanes + lane)

        def adjust() -> None:
            with self._program.unrolled(row, vector, lane):
                self._program.store(score, guard([last - first], with_values(logit, {family.scores: score}), -math.inf))

        return adjust

    def _exponentiate(self, scores: Accumulators) -> None:
        """Turns the logits into weights. Each lane keeps the total of its own, and those are added at the end."""
        program, peaks, totals = self._program, self._for_each_row("new_peaks"), self._totals

        def peak(row: Size) -> Expr:
            logits: list[Expr] = [self._peaks[row], *(scores.own(row, n) for n in range(scores.own_columns))]
            return reduce(Reducer.MAX_NUMBER.combine, logits)

        program.assign(peaks, peak)
        all_reduce(program, Reducer.MAX_NUMBER, peaks, self._lanes_in_row)
        self._rescale(peaks)
        row, column = index("own_row", scores.own_rows), index("own_key", scores.own_columns)
        with program.unrolled(row, column):
            program.store(scores.own(row, column), self._exp_below(scores.own(row, column), peaks[row]))
            program.store(totals[row], totals[row] + scores.own(row, column))

    def _rescale(self, peaks: Array) -> None:
        program, mixed, factors = self._program, self._mixed, self._for_each_row("factors")
        program.assign(factors, lambda row: self._exp_below(self._peaks[row], peaks[row]))
        program.assign(self._peaks, lambda row: peaks[row])
        program.assign(self._totals, lambda row: self._totals[row] * factors[row])
        row, column = index("own_row", mixed.own_rows), index("own_feature", mixed.own_columns)
        with program.unrolled(row, column):
            program.store(mixed.own(row, column), mixed.own(row, column) * factors[row])

    def _exp_below(self, x: Expr, peak: Expr) -> Expr:
        """While all of a row's logits have been minus infinity, its weights are zeros."""
        below = x - select(equal(peak, -math.inf), 0, peak)
        return (
            rough_exp2(below * math.log2(math.e))
            if self._instruction.uses_tensor_cores
            else maths.exp_nonpositive(below)
        )

    def _mix(self, weights: Accumulators, values: SharedTile, step: Size) -> None:
        program, warp, instruction = self._program, self._warp, self._instruction
        if not instruction.uses_tensor_cores:
            tile = SharedTile(program, "weights", self._family.workload.tile_shapes(self._tiling)[-1], 1)
            row, column = index("own_row", weights.own_rows), index("own_key", weights.own_columns)
            with program.unrolled(row, column):
                place = tile.at(0, self._query + weights.row_of(row), self._key + weights.column_of(column))
                program.store(place, as_operand(weights.own(row, column), instruction))
            program.emit(Barrier())
        turn, kind = self._along(self._own_keys)
        with program.loop(turn, kind):
            term = self._key + turn * instruction.depth
            if instruction.uses_tensor_cores:
                left = _as_left_fragments(weights, turn)
            else:
                left = warp.load_left(tile, 0, self._query, self._own_queries, term)
            self._mixed.add_product(left, warp.load_right(values, step, 0, self._tiling.features, term))

    def _normalize(self) -> None:
        """Makes each slice's mixture its share of the result, which is linear in it."""
        program, family, mixed, slices = self._program, self._family, self._mixed, self._tiling.slices
        all_reduce(program, Reducer.SUM, self._totals, self._lanes_in_row)
        if slices > 1:
            peaks = self._for_each_row("all_peaks")
            program.assign(peaks, lambda row: self._peaks[row])
            all_reduce(program, Reducer.MAX_NUMBER, peaks, slices, program.threads // slices)
            self._rescale(peaks)
            all_reduce(program, Reducer.SUM, self._totals, slices, program.threads // slices)
        (total,), scales = family.scale.sources, self._for_each_row("scales")
        program.assign(scales, lambda row: with_values(family.scale.body, {total: self._totals[row]}))
        row, column = index("own_row", mixed.own_rows), index("own_feature", mixed.own_columns)
        with program.unrolled(row, column):
            own = mixed.own(row, column)
            program.store(own, with_values(family.result.body, {family.mixed: own, family.scale: scales[row]}))


def _as_left_fragments(weights: Accumulators, turn: Size) -> Array:
    """Two fragments of totals, side by side, have their elements in the lanes where a left one wants them."""
    program, totals = weights.warp.program, weights.registers
    left = program.registers("weights", U32, totals.shape[0], weights.instruction.left.registers)

    def pair(down: Size, register: Size) -> Expr:
        return pair_of_halves(*(totals[down, 2 * turn + register // 2, 2 * (register % 2) + n] for n in (0, 1)))

    program.assign(left, pair)
    return left
