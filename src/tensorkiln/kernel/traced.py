"""A user's operator as algorithms alone, for a back end that builds no graph around it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import Size, Symbol
from tensorkiln.kernel.algorithm import Tensor
from tensorkiln.kernel.schedule import Scheduler


@dataclass(frozen=True)
class Port:
    name: str
    tensor: Tensor
    """An argument for an input, and a stage for an output."""
    stored: DType
    """Its type in memory, which may be narrower than the one that formulas compute in."""


@dataclass(frozen=True)
class TracedOperator:
    """Its formulas call the elementary functions as `Builtin`s, by their names in `tensorkiln.lang`."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    requirements: Mapping[Size, str]
    """Margins that must not be negative, each with what to say if it is."""
    scheduler: Scheduler | None

    @property
    def dimensions(self) -> list[Symbol]:
        sizes = (size for port in self.inputs for size in port.tensor.shape)
        return list(dict.fromkeys(size for size in sizes if isinstance(size, Symbol)))
