"""What every kernel family provides: a small space of configs, a cost for each, and a schedule for each."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

from tensorkiln.core.dtypes import DType
from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Shape, Size, Substitution
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Scatter, Stage, define, extent_of
from tensorkiln.kernel.expr import Expr, transform
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.schedules.costs import sized

Config = TypeVar("Config", bound=Hashable)


@dataclass(frozen=True)
class Epilogue:
    """The elementwise work between a family's result and memory."""

    apply: Callable[[Shape, Expr], tuple[Expr, Size]]
    """Takes an element's position and value; gives the value to store and its offset."""
    operations: int
    """Roughly how many instructions that takes."""

    def after(self, core: Stage, position: Sequence[Size] | None = None, margins: Shape = ()) -> Stage:
        """The kernel's output, on the axes of `core`. Give the `position` in the result if `core` has regrouped it."""
        value, offset = self.apply(tuple(core.axes if position is None else position), core[core.axes])
        return define("out", core.axes, value, Scatter(offset, margins))

    def joined(self, core: Stage, position: Sequence[Size] | None = None, margins: Shape = ()) -> Stage:
        """The same under the core's own name, and with its formula inside unless it needs loops of its own."""
        out = self.after(core, position, margins)
        if core.reducer or core.updates:
            return out
        return replace(
            out, name=core.name, body=transform(out.body, lambda x: core.body if x is core[core.axes] else x)
        )

    def after_updates(self, core: Stage) -> Stage:
        """No element is final before the last update, so this is a kernel of its own, unless it would only copy."""
        out = self.after(core)
        assert out.scatter
        pinned = Substitution({axis: 0 for axis in core.axes if axis.high == 0})
        stays_put = pinned(out.scatter.offset) == pinned(flatten(core.axes, core.shape))
        return core if stays_put and out.body is core[core.axes] else out


class Specialization(NamedTuple):
    margin: Size
    """The schedule takes over at the sizes where this is not negative."""
    schedule: Schedule


@dataclass(frozen=True)
class KernelFamily(ABC, Generic[Config]):
    """One way to compute one fused group."""

    name: ClassVar[str]
    is_preferred: ClassVar[bool] = False
    """The user has asked for it, so only a measurement can put another family in its place."""
    target: Target
    epilogue: Epilogue

    @abstractmethod
    def configs(self) -> Iterable[Config]:
        """Every config that is worth considering. Each gives a legal schedule."""

    @abstractmethod
    def cycles(self, config: Config) -> float:
        """The estimated cost at typical sizes, summed over all cores."""

    @abstractmethod
    def schedule(self, config: Config) -> Schedule: ...

    def specialization(self, config: Config) -> Specialization | None:
        """Other code for some of the symbolic sizes. It must read the constants in the same layouts."""
        return None

    def arithmetic_share(self, config: Config) -> float:
        """The time of its arithmetic in float32 operations, over the operations that its operator nominally has."""
        return 1.0

    def staged_bytes(self, config: Config) -> int:
        """The memory that it takes for copies of its operands at typical sizes, where that depends on the config."""
        return 0

    def describe(self, config: Config) -> str:
        settings = vars(config) if is_dataclass(config) else {"scale": config}
        return " ".join([self.name, *(f"{name}={value}".replace(" ", "") for name, value in settings.items())])

    def lanes(self, dtype: DType) -> int:
        return min(self.target.lanes(dtype), 16)


@dataclass(frozen=True)
class Streaming(KernelFamily[float]):
    """A family whose cost is in proportion to the elements that it visits. The config scales the length of a task."""

    core: Stage

    def configs(self) -> Iterator[float]:
        return iter((1.0, 0.25, 4.0))

    def cycles(self, config: float) -> float:
        extents = (*self.core.shape, *map(extent_of, self.core.reduced))
        return math.prod(map(sized, extents)) / self.lanes(self.core.dtype) * (2 + abs(math.log(config)) / 10)
