"""Update definitions, as in Halide: the one way to say that work is sequential or scattered.

A stage's formula gives each element its first value. Its updates then run in order, each a nest of loops that
assigns one element in each iteration, and may read what earlier iterations left. Other stages see only the result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.core.dtypes import BOOL, I64, DType
from tensorkiln.core.symbolic import Shape, Size, Symbol, index, symbols_of
from tensorkiln.kernel.algorithm import Stage, compute, extent_of, reads, tensors_behind
from tensorkiln.kernel.expr import Expr, constant


@dataclass(frozen=True)
class Decision:
    """A number that an update takes from data, inside its first `depth` axes and before the others run."""

    depth: int
    variable: Symbol
    value: Expr
    is_condition: bool
    """If it is, the axes inside are skipped where it is zero. If not, it is an index or an extent."""


@dataclass(eq=False, kw_only=True)
class Update(Stage):
    """At each value of `axes` in row-major order, `body` is assigned to `owner[target]`.

    It is a stage so that schedules can hold its loops, but it has no elements of its own to read.
    """

    owner: Stage
    target: Shape
    independent: frozenset[Symbol]
    decisions: tuple[Decision, ...]
    """Outermost first."""

    @property
    def formulas(self) -> list[Expr]:
        return [self.body, *(decision.value for decision in self.decisions)]

    @property
    def fetched(self) -> frozenset[Symbol]:
        """The symbols whose range only the data knows: those of its decisions, and the axes that they bound."""
        variables = frozenset(decision.variable for decision in self.decisions)
        return variables | {axis for axis in self.axes if not variables.isdisjoint(symbols_of(axis.high))}

    @property
    def task_axes(self) -> tuple[Symbol, ...]:
        """Those that may be shared among threads: the independent ones outside all others and all conditions."""
        ordered = [depth for depth, axis in enumerate(self.axes) if axis not in self.independent]
        conditional = [decision.depth for decision in self.decisions if decision.is_condition]
        return self.axes[: min([*ordered, *conditional, len(self.axes)])]

    @property
    def free_axes(self) -> list[Symbol]:
        """The independent ones that slice the stage, whose loops may therefore go anywhere in the nest."""
        return [axis for axis in self.slicing_axes if axis in self.independent]

    @property
    def slicing_axes(self) -> list[Symbol | None]:
        """For each axis of the owner, the one of these whose every position reads and writes only its own slice."""
        touched = [self.target, *(read.indices for read in reads(*self.formulas) if read.tensor is self.owner)]
        return [
            next((axis for axis in self.axes if all(at is axis for at in indices)), None)
            for indices in zip(*touched, strict=True)
        ]


def add_update(
    stage: Stage,
    axes: Sequence[Symbol],
    target: Sequence[Size | Expr],
    value: Callable[[Expr], Expr],
    independent: Collection[Symbol] = (),
    conditions: Mapping[Symbol, Expr] | None = None,
    fetched: Mapping[Symbol, Expr] | None = None,
) -> None:
    """At each value of `axes`, outermost first, replace the element at `target` by `value` of it.

    An index that is an expression is clamped to its axis, so no write leaves the buffer.

    Calling an axis `independent` is a promise that, at given positions on the axes outside it, none of its
    iterations touches an element that another one writes. They may then be tasks or vector lanes.

    An axis's condition is tested once at each position on it. Where it is false, the axes inside cost nothing.

    A `fetched` symbol takes its value from data, just inside the last axis or earlier symbol that the value names, and
    is clamped to its bounds. It may be used in indices, and in the extents of the axes further in.
    """
    name, axes = f"{stage.name}.update{len(stage.updates)}", tuple(axes)
    decisions, depths = [], {axis: depth for depth, axis in enumerate(axes, 1)}
    for variable, source in (fetched or {}).items():
        depths[variable] = max((depths.get(each, 0) for each in source.symbols), default=0)
        decisions.append(Decision(depths[variable], variable, source.cast(I64), is_condition=False))
    for axis, test in (conditions or {}).items():
        depth = axes.index(axis) + 1
        if test.dtype != BOOL or not test.symbols.isdisjoint(axes[depth:]):
            raise TypeError(f"the condition on {axis} must be a boolean that depends on no axis inside it")
        decisions.append(Decision(depth, index(f"{name}.passes{depth}", 2), test.cast(I64), is_condition=True))
    position: list[Size] = []
    for at, extent in zip(target, stage.shape, strict=True):
        if isinstance(at, Expr):
            variable = index(f"{name}.target{len(position)}", extent)
            decisions.append(Decision(_depth_of(at, stage, depths), variable, at.cast(I64), is_condition=False))
            at = variable
        position.append(at)
    body = value(stage[position])
    if body.dtype != stage.dtype:
        raise TypeError(f"{stage.name} holds {stage.dtype}, and is updated with {body.dtype}")
    others = {read.tensor for read in reads(body, *(decision.value for decision in decisions))} - {stage}
    if stage in tensors_behind(*others):
        raise TypeError(f"an update of {stage.name} cannot read another stage that is computed from it")
    stage.updates.append(
        Update(
            name,
            stage.dtype,
            tuple(map(extent_of, axes)),
            axes,
            body,
            owner=stage,
            target=tuple(position),
            independent=frozenset(independent),
            decisions=tuple(sorted(decisions, key=lambda decision: decision.depth)),
        )
    )


def _depth_of(at: Expr, stage: Stage, depths: Mapping[Symbol, int]) -> int:
    """How many axes an index changes with. One that reads the stage may change with any."""
    if any(read.tensor is stage for read in reads(at)):
        return max(depths.values(), default=0)
    return max((depths.get(each, 0) for each in at.symbols), default=0)


def uninitialized(name: str, dtype: DType, shape: Shape) -> Stage:
    """A stage with no first values, so it costs nothing for its size. Its updates must write all that is used."""
    stage = compute(name, shape, lambda *_: constant(dtype, 0))
    stage.is_in_place = True
    return stage


def owner_of(stage: Stage) -> Stage:
    """The stage whose buffer this one writes."""
    return stage.owner if isinstance(stage, Update) else stage
