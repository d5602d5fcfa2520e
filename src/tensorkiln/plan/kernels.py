"""A kernel as the planner sees it: C text, and plain facts about its buffers. This is what the cache keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.layout import Layout


@dataclass(frozen=True, eq=False)
class Operand:
    """A buffer: one of the group's inputs, a temporary, or the output."""

    bytes: Size
    input_number: int | None = None
    layout: Layout | None = None


@dataclass(frozen=True)
class Routine:
    """One C function, called once for each task."""

    symbol: str
    source: str
    reads: tuple[Operand, ...]
    writes: Operand
    sizes: Shape
    tasks: Size
    scratch_bytes: Size
    runs_once: bool
    """It makes a temporary from the weights alone, so opening the model can call it."""
    may_overwrite: tuple[Operand, ...]
    """Those that it reads only at the element being written."""
    threads: int = 0
    """On a GPU, each task is a block of this many."""
    only_copies: bool = False
    """It stores each element of its one operand at the same offset, so in place it need not run."""


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    key: str
    label: str
    """The family and config that it was scheduled with."""
    arithmetic_share: float
    routines: tuple[Routine, ...]
    """In order. The last one writes the output."""

    def bound(self, bindings: Mapping[Symbol, Size]) -> CompiledKernel:
        """The same code, as it is called with these sizes for its symbols."""
        size = Substitution(bindings)

        @cache
        def operand(general: Operand) -> Operand:
            return replace(general, bytes=size(general.bytes))

        def routine(general: Routine) -> Routine:
            return replace(
                general,
                reads=tuple(map(operand, general.reads)),
                writes=operand(general.writes),
                sizes=tuple(map(size, general.sizes)),
                tasks=size(general.tasks),
                scratch_bytes=size(general.scratch_bytes),
                may_overwrite=tuple(map(operand, general.may_overwrite)),
            )

        return replace(self, routines=tuple(map(routine, self.routines))) if bindings else self


@dataclass(frozen=True)
class CompiledGroup:
    group: Group
    kernel: CompiledKernel

    @property
    def arguments(self) -> dict[Operand, Value]:
        inputs, read = self.group.inputs, (operand for routine in self.kernel.routines for operand in routine.reads)
        return {operand: inputs[operand.input_number] for operand in read if operand.input_number is not None}

    @property
    def weight_layouts(self) -> dict[int, Layout]:
        """By the number of each constant input."""
        weights = (operand for operand, value in self.arguments.items() if value.data is not None)
        return {each.input_number: each.layout for each in weights if each.layout and each.input_number is not None}
