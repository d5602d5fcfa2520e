"""Layers with so few channels that a vector takes those of several pixels. selection/folding.py makes their sums."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules.cpu.contraction import Contraction
from tensorkiln.schedules.cpu.depthwise import DepthwiseWindow, Patch
from tensorkiln.schedules.cpu.moves import stage_copy


@dataclass(frozen=True)
class FoldedContraction(Contraction):
    name = "folded_contraction"


@dataclass(frozen=True)
class FoldedWindow(DepthwiseWindow):
    """The source keeps its own pixels, and has no room between them. Neighbouring vectors share none of their loads."""

    name = "folded_window"

    def configs(self) -> Iterator[Patch]:
        return (config for config in super().configs() if not config.slides)

    def _schedule_source(self, s: Schedule, task: Loop, image_row: Loop, config: Patch) -> None:
        if not self.source_is_view:
            stage_copy(s, self.source, task, self.lanes(self.totals.dtype), whole_pixels=True)
