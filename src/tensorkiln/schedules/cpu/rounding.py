"""Rounding activations to scaled blocks. A block is read into L1 once, and all its passes happen there."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.core.dtypes import F32
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, tensors_behind
from tensorkiln.kernel.block_scaling import Blocks, RoundingStages, rounded
from tensorkiln.kernel.byte_scaling import WORDS, ByteStages, rounded_to_bytes
from tensorkiln.kernel.float16_scaling import Float16Stages, Runs, rounded_to_float16
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules import costs
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.family import Epilogue, Streaming
from tensorkiln.schedules.vectors import vector_total

Stages: TypeAlias = RoundingStages | Float16Stages | ByteStages

_BLOCK_CYCLES, _VECTOR_CYCLES = 60, 4
"""For each block: two folds across the lanes, a root and two divisions. For each vector: the three passes."""


@dataclass(frozen=True)
class RowRounding(Streaming):
    """A norm that feeds only this is among the stages behind it."""

    name = "rounding"
    stages: Stages

    def _row_cycles(self) -> float:
        count, terms = static_shape(self.stages.terms.shape[-2:])
        return count * (_BLOCK_CYCLES + terms * (_VECTOR_CYCLES / self.lanes(F32) + 4 / costs.L2_BYTES_PER_CYCLE))

    def cycles(self, config: float) -> float:
        rows = math.prod(map(sized, self.core.shape[:-2]))
        return rows * self._row_cycles() * (1 + abs(math.log(config)) / 100) + costs.STEP_CYCLES

    def schedule(self, config: float) -> Schedule:
        *row, block, place = self.core.axes
        out, lanes = self.epilogue.after(self.core, (*row, block * self.core.shape[-1] + place)), self.lanes(F32)
        s = Schedule(out)
        *rows, blocks, places = s.loops(out)
        s.vectorize(places, min(lanes, WORDS) if isinstance(self.stages, ByteStages) else lanes)
        each_row = spread(s, list(zip(rows, out.shape, strict=False)), self._row_cycles() / config)
        assert each_row
        for stage in _stored_for_a_row(self.stages.terms):
            _along_row(s, stage, each_row, len(rows), lanes)
        round_in(s, self.stages, blocks, lanes)
        return s


def rounding(target: Target, epilogue: Epilogue, x: Tensor) -> RowRounding:
    stages = rounded(x, Blocks.of(*static_shape(x.shape[-1:])))
    return RowRounding(target, epilogue, stages.words, stages)


def float16_rounding(target: Target, epilogue: Epilogue, x: Tensor) -> RowRounding:
    stages = rounded_to_float16(x, Runs.of(*static_shape(x.shape[-1:])))
    return RowRounding(target, epilogue, stages.words, stages)


def byte_rounding(target: Target, epilogue: Epilogue, x: Tensor) -> RowRounding:
    stages = rounded_to_bytes(x)
    return RowRounding(target, epilogue, stages.words, stages)


def round_in(s: Schedule, stages: Stages, block: Loop, lanes: int) -> None:
    """Compute all but the words for each block, with the vectors running along it."""
    terms, *others, _ = stages
    for stage in others if _is_in_memory(terms) else (terms, *others):
        _along_row(s, stage, block, len(stages.peak.axes), lanes)


def _along_row(s: Schedule, stage: Stage, at: Loop, outer_axes: int, lanes: int) -> None:
    s.compute_at(stage, at)
    if stage.reducer:
        vector_total(s, stage, lanes)
    elif len(stage.axes) > outer_axes:
        s.vectorize(s.loops(stage)[-1], lanes)
        s.partition(stage)


def _is_in_memory(stage: Stage) -> bool:
    has_reduction = any(isinstance(x, Stage) and x.reducer for x in tensors_behind(stage))
    return not has_reduction and Access(stage).stride(stage.axes[-1]) == 1


def _stored_for_a_row(terms: Stage) -> list[Stage]:
    """A norm's totals, what it works out from them for the row, and its input unless that is in memory."""
    behind = [x for x in tensors_behind(terms) if isinstance(x, Stage) and x is not terms]
    stored: list[Stage] = []
    for stage in behind:
        if stage.reducer:
            sources = (x for x in stage.sources if isinstance(x, Stage) and x not in stored)
            stored += [*(x for x in sources if not _is_in_memory(x)), stage]
        elif stage.shape == terms.shape[:-2] and any(x in stored for x in stage.sources):
            stored.append(stage)
    return stored
