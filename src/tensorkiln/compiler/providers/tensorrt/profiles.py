"""Optimisation profiles: the least, the typical and the largest shape of each input that an engine is built for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from tensorkiln.compiler.providers.tensorrt.subgraph import Subgraph
from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.symbolic import (
    Size,
    Substitution,
    Symbol,
    at_most,
    highest,
    lowest,
    sorted_symbols,
    symbol,
    symbols_of,
    typical,
)
from tensorkiln.graph.types import Dimensions

_HEADROOM, _LEAST_LIMIT = 8, 64
"""An engine needs a largest size. A dimension with none gets this multiple of its typical size, and at least this."""
_MOST_TRIES = 4096


class Range(NamedTuple):
    least: int
    typical: int
    most: int


def dimension_ranges(subgraph: Subgraph, margins: Collection[Size]) -> dict[Symbol, Range]:
    """`margins` are the model's requirements. TensorRT wants the ends of a profile to be sizes that the model takes."""
    ranges = {}
    for dimension in sorted_symbols(size for type in subgraph.inputs.values() for size in type.shape):
        own = [margin for margin in margins if symbols_of(margin) == {dimension}]
        least, most = lowest(dimension), highest(dimension)
        usual = _first_valid(dimension, own, range(typical(dimension), most + 1), typical(dimension))
        if most == LARGEST_DIMENSION:
            most = min(max(_HEADROOM * usual, _LEAST_LIMIT), most)
        if all(Substitution({dimension: 0})(type.elements) == 0 for type in subgraph.outputs.values()):
            least = min(max(least, 1), most)  # The runtime skips a subgraph whose results are empty.
        least = _first_valid(dimension, own, range(least, most + 1), least)
        most = _first_valid(dimension, own, range(most, least - 1, -1), most)
        ranges[dimension] = Range(least, min(max(least, usual), most), most)
    return ranges


def _first_valid(dimension: Symbol, margins: Collection[Size], sizes: Iterable[int], default: int) -> int:
    def is_valid(size: int) -> bool:
        evaluate = Dimensions({dimension: size}).size
        return all(evaluate(margin) >= 0 for margin in margins)

    return next(filter(is_valid, islice(sizes, _MOST_TRIES)), default)


def profile_of(subgraph: Subgraph, ranges: Mapping[Symbol, Range]) -> dict[str, list[Range]]:
    """The range of each axis, for the inputs whose shape varies."""
    points = [Dimensions({x: range[n] for x, range in ranges.items()}) for n in range(len(Range._fields))]
    narrow = Substitution({x: symbol(x.name, range.least, range.most) for x, range in ranges.items()})

    def range_of(size: Size) -> Range:
        """Most sizes grow with the dimensions. Others, such as a padding, get bounds that may be wider than need be."""
        (first, usual, last), bounded = (point.size(size) for point in points), narrow(size)
        least = first if at_most(first, bounded) else lowest(bounded)
        return Range(max(least, 0), max(usual, 0), last if at_most(bounded, last) else highest(bounded))

    return {name: [*map(range_of, type.shape)] for name, type in subgraph.inputs.items() if sorted_symbols(type.shape)}
