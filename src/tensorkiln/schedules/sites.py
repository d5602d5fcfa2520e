"""Where a stage would be read once the stages after it are inlined, without building those formulas."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

from tensorkiln.core.symbolic import Substitution
from tensorkiln.kernel.algorithm import Stage, Tensor, reads, tensors_behind
from tensorkiln.kernel.expr import Read

Site: TypeAlias = tuple[Stage, Read]
"""A stored stage, and a read in terms of its axes."""


class Sites:
    """Tell it of each stage, readers first. A chain of stencils then costs what its reads do, and not their product."""

    def __init__(self) -> None:
        self._sites = defaultdict[Tensor, dict[Site, None]](dict)

    def of(self, tensor: Tensor) -> list[Site]:
        return list(self._sites[tensor])

    def store(self, stage: Stage) -> None:
        for read in reads(*stage.formulas):
            self._sites[read.tensor][stage, read] = None

    def inline(self, stage: Stage) -> None:
        own = list(reads(stage.body))
        for reader, site in self.of(stage):
            moved = Substitution(dict(zip(stage.axes, site.indices, strict=True)))
            for read in own:
                self._sites[read.tensor][reader, Read(read.dtype, read.tensor, tuple(map(moved, read.indices)))] = None


def reads_each_once(stage: Stage) -> bool:
    """Whether inlining all that is behind a stage would read each tensor at one index, and so cannot blow up."""
    sites = Sites()
    sites.store(stage)
    for tensor in reversed(tensors_behind(stage)[:-1]):
        if len(sites.of(tensor)) > 1:
            return False
        if isinstance(tensor, Stage):
            sites.inline(tensor)
    return True
