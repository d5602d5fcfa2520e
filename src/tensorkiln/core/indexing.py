"""Row-major positions: between an index for each axis and one flat number."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Size,
    Symbol,
    linear_in,
    recombine,
    symbols_of,
    terms_of,
)

_ON_ARRAYS: dict[type, Callable[[Any, Any], Any]] = {
    Quotient: np.floor_divide,
    Remainder: np.remainder,
    Minimum: np.minimum,
    Maximum: np.maximum,
}


def is_static(shape: Sequence[Size]) -> bool:
    return all(isinstance(extent, int) for extent in shape)


def static_shape(shape: Sequence[Size]) -> tuple[int, ...]:
    """A shape that is known to hold no symbols, typed as such."""
    assert is_static(shape), f"{shape} is not static"
    return tuple(extent for extent in shape if isinstance(extent, int))


def flatten(indices: Sequence[Size], shape: Sequence[Size]) -> Size:
    position: Size = 0
    for at, extent in zip(indices, shape, strict=True):
        position = position * extent + at
    return recombine(position)


def unflatten(position: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The inverse of `flatten`, for a position inside the shape."""
    indices: list[Size] = []
    for extent in shape[:0:-1]:
        if extent == 0:
            return (0,) * len(shape)
        indices.append(position % extent)
        position = position // extent
    return (position, *reversed(indices))[: len(shape)]


def stride_along(size: Size, moving: Symbol) -> Size | None:
    """How much `size` grows when a symbol grows by 1, or None if that varies."""
    line = linear_in(size, moving)
    return None if line is None or moving in symbols_of(line[0]) | symbols_of(line[1]) else line[0]


def with_remainders(size: Size) -> Size:
    """Undoes `recombine` where a symbol stands beside its own quotient, whose ranges must not be taken apart.

    `2 * x - 3 * (x // 2)` becomes `x // 2 + 2 * (x % 2)`.
    """
    for atom in (atom for monomial in terms_of(size) for atom in monomial):
        if isinstance(atom, Quotient) and isinstance(atom.right, int):
            shift = terms_of(atom.left).get((), 0)
            if isinstance(whole := atom.left - shift, Symbol) and (line := linear_in(size, whole)) and line[0] != 0:
                return line[0] * (atom.right * atom + atom.left % atom.right - shift) + line[1]
    return size


def is_aligned_run(offset: Size, lane: Symbol, length: int, stride: int = 1) -> bool:
    """Whether the lanes take consecutive places of `stride` elements, from a multiple of `length` places."""
    return stride_along(offset, lane) == stride and (offset - stride * lane) % (stride * length) == 0


def coarse_margin(margin: Size, lane: Symbol, width: int) -> Size | None:
    """A margin of the same sign that is equal in all the lanes of a vector, if there is one."""
    if lane not in symbols_of(margin):
        return margin
    return None if lane in symbols_of(margin // width) else margin // width


def evaluate_over(size: Size, positions: Mapping[Symbol, Array]) -> Array:
    """The value of an index at many positions at once."""
    return np.asarray(evaluate_with(size, positions, _ON_ARRAYS))


def evaluate_with(size: Size, values: Mapping[Any, Any], meanings: Mapping[type, Callable[[Any, Any], Any]]) -> Any:
    """In another kind of integers, given the value of each symbol and the meaning of each kind of `Binary`."""

    def total(size: Size) -> Any:
        return sum(math.prod(map(evaluate, monomial), start=factor) for monomial, factor in terms_of(size).items())

    @cache
    def evaluate(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return values[atom]
        assert isinstance(atom, Binary)
        return meanings[type(atom)](total(atom.left), total(atom.right))

    return total(size)
