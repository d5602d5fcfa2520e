"""Fused groups to kernels. Groups that differ only in their tensors share one."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln.core.symbolic import symbols_of, typical
from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.lowering import Kernel, lower
from tensorkiln.kernel.statements import Buffer
from tensorkiln.lower.operands import Operands, is_literal
from tensorkiln.lower.problems import problems
from tensorkiln.ops.group import Group
from tensorkiln.schedules.problem import Problem

_WORTH_SHARING_BYTES = 1 << 20


class Candidate(NamedTuple):
    problem: Problem[Any]
    config: Hashable
    cycles: float

    @property
    def label(self) -> str:
        """Names the candidate among those of its kernel, in every process."""
        return self.problem.describe(self.config)


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    key: str
    candidate: Candidate
    kernel: Kernel
    input_numbers: Mapping[Buffer, int]
    """Which of a group's inputs each argument is."""

    @property
    def family(self) -> str:
        return self.candidate.problem.family

    @property
    def config(self) -> Hashable:
        return self.candidate.config

    @property
    def arithmetic_share(self) -> float:
        return self.candidate.problem.arithmetic_share(self.config)


@dataclass(frozen=True)
class LoweredGroup:
    group: Group
    scheduled: ScheduledKernel

    @property
    def arguments(self) -> dict[Buffer, Value]:
        inputs = self.group.inputs
        return {buffer: inputs[number] for buffer, number in self.scheduled.input_numbers.items()}

    @property
    def layouts(self) -> dict[Value, Layout]:
        return {value: self.scheduled.kernel.layouts[buffer] for buffer, value in self.arguments.items()}


def lower_groups(
    groups: Sequence[Group], target: Target, techniques: Set[Technique], choices: Mapping[str, str]
) -> list[LoweredGroup]:
    """`choices` holds a candidate's label by kernel key. Other kernels get the one with the lowest estimate."""
    kernels: dict[Hashable, ScheduledKernel] = {}

    def lower_one(group: Group, layouts: Mapping[int, Layout]) -> LoweredGroup:
        key = kernel_key(group)
        if (variant := (key, *layouts.items())) not in kernels:
            operands = Operands(group)
            options = candidates(operands, target, techniques)
            chosen = [option for option in options if option.label == choices[key]] if key in choices else []
            kernels[variant] = _schedule(
                key, operands, min(chosen or options, key=lambda option: option.cycles), layouts
            )
        return LoweredGroup(group, kernels[variant])

    lowered = [lower_one(group, {}) for group in groups]
    # So that a large weight is stored once, kernels with no layout of their own for it read it in another's.
    packed = {
        value: layout for each in lowered for value, layout in each.layouts.items() if layout.panel_axis is not None
    }
    for place, each in enumerate(lowered):
        plain = [x for x, layout in each.layouts.items() if layout.panel_axis is None and x in packed]
        if shared := {
            each.group.inputs.index(x): packed[x] for x in plain if typical(x.type.bytes) >= _WORTH_SHARING_BYTES
        }:
            lowered[place] = lower_one(each.group, shared)
    return lowered


def candidates(operands: Operands, target: Target, techniques: Set[Technique]) -> list[Candidate]:
    found = problems(operands, target, techniques)
    return [Candidate(problem, config, problem.cycles(config)) for problem in found for config in problem.configs()]


def kernel_key(group: Group) -> str:
    """Equal for two groups, of any models, exactly when the same code serves both."""
    inputs = group.inputs
    numbers = {value: number for number, value in enumerate((*inputs, *group.members))}
    dimensions = {
        symbol for value in numbers for size in (*value.shape, *value.op.sizes) for symbol in symbols_of(size)
    }
    description = (
        sorted((symbol.name, symbol.low, symbol.high, typical(symbol)) for symbol in dimensions),
        [(str(x.type), str(x.op) if is_literal(x) else x.data is None) for x in inputs],
        [(repr(x.op), x.shape, x in group.epilogue, *map(numbers.__getitem__, x.operands)) for x in group.members],
    )
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:24]


def _schedule(key: str, operands: Operands, candidate: Candidate, layouts: Mapping[int, Layout]) -> ScheduledKernel:
    schedule = candidate.problem.schedule(candidate.config)
    for number, layout in layouts.items():
        schedule.store_as(operands.tensors[operands.group.inputs[number]], layout)
    kernel = lower(schedule)
    numbers = {operands.tensors[value]: number for number, value in enumerate(operands.group.inputs)}
    return ScheduledKernel(key, candidate, kernel, {buffer: numbers[x] for buffer, x in kernel.arguments.items()})
