"""What formulas read, before the bounds are known: arguments, other formulas, extensions and outside functions."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, Symbol
from tensorkiln.kernel.algorithm import Monoid, Tensor, reads
from tensorkiln.kernel.expr import Expr, Lookup, Read

Boundary: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


class Fit(Enum):
    """What an axis asks of an index that runs along it."""

    EXACT = "exact"
    """Read at the bare index, it has as many positions as the index has values."""
    WITHIN = "within"
    """It only has to hold them."""
    OPEN = "open"
    """It can be read anywhere. Its size is a suggestion."""


class Extent(NamedTuple):
    size: Size | None
    fit: Fit


@dataclass(eq=False, kw_only=True)
class Source(Tensor):
    """Its `shape` serves only to count the axes."""

    extents: tuple[Extent, ...]
    is_read: bool = False
    """By another source, so it can have no more updates."""

    @property
    def known_shape(self) -> Shape:
        if unknown := [axis for axis, extent in enumerate(self.extents) if extent.size is None]:
            raise ModelError(f"no read tells the size of axis {unknown[0]} of {self.name}; give it a shape=")
        return tuple(extent.size for extent in self.extents if extent.size is not None)


@dataclass(eq=False, kw_only=True)
class Argument(Source):
    tensor: Tensor


class Assignment(NamedTuple):
    """An update: at each value of the indices, which come with their sizes, `element` is given `value`."""

    indices: tuple[tuple[Symbol, Size], ...]
    element: Expr
    """As it would be read."""
    value: Expr


@dataclass(eq=False, kw_only=True)
class Formula(Source):
    axes: tuple[Symbol, ...]
    body: Expr
    reducer: Monoid | None = None
    reduced: tuple[tuple[Symbol, Size], ...] = ()
    updates: list[Assignment] = field(default_factory=list)

    @property
    def formulas(self) -> list[Expr]:
        return [self.body, *(part for update in self.updates for part in (update.element, update.value))]


@dataclass(eq=False, kw_only=True)
class Extension(Source):
    source: Source
    boundary: Boundary
    fill: Expr


@dataclass(eq=False, kw_only=True)
class Outside(Source):
    """The result of a C function."""

    function: str
    arguments: tuple[Source | Size | float, ...]
    files: tuple[Path, ...]


def mark_as_read(formula: Expr, but: Source | None = None) -> None:
    for read in reads(formula):
        if isinstance(read.tensor, Source) and read.tensor is not but:
            read.tensor.is_read = True


def read_at(site: Expr) -> tuple[Tensor, list[Size | Expr]]:
    """The tensor and the indices of a read with its lookups around it. An index from data is its value."""
    positions, read = site.chain if isinstance(site, Lookup) else ({}, site)
    assert isinstance(read, Read)
    return read.tensor, [positions.get(at, at) if isinstance(at, Symbol) else at for at in read.indices]


def exactly(shape: Shape) -> tuple[Extent, ...]:
    return tuple(Extent(size, Fit.EXACT) for size in shape)
