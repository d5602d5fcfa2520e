"""Shape inference: each index runs from zero for as long as the reads that it steers stay inside their tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tensorkiln.core.ranges import Range, range_of
from tensorkiln.core.symbolic import Quotient, Size, Symbol, linear_in, minimum, symbols_of, terms_of
from tensorkiln.kernel.algorithm import reads
from tensorkiln.kernel.expr import Expr
from tensorkiln.lang.sources import Extent, Fit, Source
from tensorkiln.lang.tracing import Trace


class _Clue(NamedTuple):
    size: Size
    fit: Fit
    tensor: str


def infer_extents(body: Expr, axes: Sequence[Symbol], known: Mapping[Symbol, Size]) -> dict[Symbol, Extent]:
    """In rounds, since `x[i + r] * w[r]` bounds `i` only once `r` is bounded. An axis with no clue has no size."""
    found: dict[Symbol, Extent] = {}
    sizes = dict(known)
    while waiting := [axis for axis in axes if axis not in found]:
        ranges = {axis: (0, size - 1) for axis, size in sizes.items()}
        clues = {axis: list(_clues(body, axis, ranges)) for axis in waiting}
        firm = {axis: kept for axis in waiting if (kept := [clue for clue in clues[axis] if clue.fit != Fit.OPEN])}
        if not (settled := firm or {axis: clues[axis] for axis in waiting if clues[axis]}):
            break
        for axis, evidence in settled.items():
            sizes[axis], fit = _decide(axis, evidence)
            found[axis] = Extent(sizes[axis], fit)
    return {axis: found.get(axis, Extent(None, Fit.OPEN)) for axis in axes}


def _clues(body: Expr, axis: Symbol, ranges: Mapping[Symbol, Range]) -> Iterator[_Clue]:
    variables = Trace.current().variables.keys()
    for read in reads(body):
        assert isinstance(read.tensor, Source)
        for at, (size, fit) in zip(read.indices, read.tensor.extents, strict=True):
            if size is None or (symbols_of(at) & variables) - ranges.keys() != {axis}:
                continue
            if (steps := _steps(at, axis, size, None if fit == Fit.OPEN else ranges)) is not None:
                yield _Clue(steps, Fit.WITHIN if fit == Fit.EXACT and at is not axis else fit, read.tensor.name)


def _steps(at: Size, axis: Symbol, size: Size, ranges: Mapping[Symbol, Range] | None) -> Size | None:
    """For how many values of the axis an index stays inside `size`. With no `ranges`, its offset is ignored."""
    moving = [atom for monomial in terms_of(at) for atom in monomial if axis in atom.symbols]
    line = linear_in(at, moving[0]) if len(moving) == 1 else None
    if line is None or not isinstance(slope := line[0], int):
        return None
    low, high = (size - 1, 0) if ranges is None else range_of(line[1], ranges)
    count = (size - 1 - high if slope > 0 else low) // abs(slope) + 1
    if isinstance(atom := moving[0], Quotient) and isinstance(atom.right, int):
        return _steps(atom.left, axis, count * atom.right, ranges)
    return count if atom is axis else None


def _decide(axis: Symbol, clues: Sequence[_Clue]) -> tuple[Size, Fit]:
    """Two tensors that are read side by side must match, or the longer would be cut short in silence."""
    trace = Trace.current()
    exact = sorted((clue for clue in clues if clue.fit == Fit.EXACT), key=lambda clue: not isinstance(clue.size, int))
    for other in exact[1:]:
        message = f"index {trace.variables[axis]} has {exact[0].size} values in {exact[0].tensor} and {other.size} in"
        trace.require_equal(exact[0].size, other.size, f"{message} {other.tensor}")
    size = reduce(minimum, (clue.size for clue in clues if clue.fit != Fit.EXACT or clue is exact[0]))
    trace.require(size, f"{clues[0].tensor} is too small for the reads along index {trace.variables[axis]}")
    return size, Fit.EXACT if exact and size == exact[0].size else Fit.OPEN if clues[0].fit == Fit.OPEN else Fit.WITHIN
