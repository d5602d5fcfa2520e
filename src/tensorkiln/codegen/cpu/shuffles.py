"""Loads and stores whose lanes are not neighbours, but lie close together: whole vectors, and shuffles between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.core.indexing import evaluate_over, stride_along
from tensorkiln.core.symbolic import Size, Substitution, Symbol, symbols_of
from tensorkiln.kernel.statements import Block, For, LoopKind, Statement, Store, loads_in

MOST_VECTORS = 4
"""That one vector's lanes are spread over. With more, moving each lane by itself costs about as much."""


def lane_pattern(size: Size, lane: Symbol, width: int) -> list[int] | None:
    """How far each lane's value is from that of the first, if those distances are constants."""
    distance = size - Substitution({lane: 0})(size)
    return evaluate_over(distance, {lane: np.arange(width)}).tolist() if symbols_of(distance) == {lane} else None


def covering_loads(pattern: Sequence[int], width: int) -> tuple[list[int], int]:
    """Where the fewest equal loads start that cover the pattern and nothing beyond its ends, and their lanes."""
    low, stop = min(pattern), max(pattern) + 1
    lanes = min(width, 1 << (stop - low).bit_length() - 1)
    return [min(start, stop - lanes) for start in range(low, stop, lanes)], lanes


def shuffled(vectors: Sequence[str], lanes: int, picks: Sequence[tuple[int, int]]) -> str:
    """The vector of these picks, each the number of a vector and a lane of it. A shuffle takes two vectors."""
    first, second, *others = vectors if len(vectors) > 1 else (vectors[0], vectors[0])
    text = _shuffle(first, second, [number * lanes + lane if number < 2 else -1 for number, lane in picks])
    for later, vector in enumerate(others, 2):
        places = [
            lanes + lane if number == later else place if number < later else -1
            for place, (number, lane) in enumerate(picks)
        ]
        text = _shuffle(text, vector, places)
    return text


def _shuffle(first: str, second: str, places: Sequence[int]) -> str:
    return f"__builtin_shufflevector({first}, {second}, {', '.join(map(str, places))})"


def interleaving_runs(block: Block) -> Iterator[Sequence[Statement]]:
    """The statements one at a time, but together where strided vector stores fill the gaps between each other."""
    place = 0
    while place < len(block):
        count = _interleaved_count(block[place : place + MOST_VECTORS])
        yield block[place : place + count]
        place += count


def _interleaved_count(block: Block) -> int:
    match block[0]:
        case For(lane, extent, LoopKind.VECTOR, width, (Store(buffer, offset),)) if extent == width:
            count = stride_along(offset, lane)
        case _:
            return 1
    if not isinstance(count, int) or not 1 < count <= len(block) or buffer.planes > 1:
        return 1
    for number, statement in enumerate(block[:count]):
        match statement:
            case For(variable, _, LoopKind.VECTOR, _, (Store() as store,)) if variable is lane:
                follows = store.buffer is buffer and store.offset == offset + number
                if follows and all(load.buffer is not buffer for load in loads_in(store.value)):
                    continue
        return 1
    return count
