"""Loads and stores whose lanes are not neighbours, but lie close together: whole vectors, and shuffles between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.core.indexing import evaluate_over, stride_along
from tensorkiln.core.symbolic import Size, Substitution, Symbol, symbols_of
from tensorkiln.kernel.expr import Application, Expr, Load, walk
from tensorkiln.kernel.statements import Block, For, LoopKind, Statement, Store, loads_in

MOST_VECTORS = 4
"""That stores are interleaved from, and that any vector may be shuffled from."""
WORD_SHUFFLE_LANES = 32
"""x86 has no shuffle of bytes across the 16-byte parts of a wider register, short of VBMI."""


def lane_pattern(size: Size, lane: Symbol, width: int) -> list[int] | None:
    """How far each lane's value is from that of the first, if those distances are constants."""
    distance = size - Substitution({lane: 0})(size)
    return evaluate_over(distance, {lane: np.arange(width)}).tolist() if symbols_of(distance) == {lane} else None


def is_worth_shuffling(pattern: Sequence[int], width: int) -> bool:
    """Each vector that the lanes are spread over takes a shuffle, which costs about what moving two lanes does."""
    return 0 < max(pattern) - min(pattern) < width * min(max(width // 2, MOST_VECTORS), 2 * MOST_VECTORS)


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


def shuffled_bytes(vectors: Sequence[str], kind: str, picks: Sequence[tuple[int, int]]) -> str:
    """The same for bytes: pick the 16-bit words that hold them, and shift down those in a high half."""
    lanes, half = len(picks), len(picks) // 2
    words = [f"(u16x{half}){vector}" for vector in (*vectors, vectors[-1])]
    pairs = [_shuffle(low, high, range(lanes)) for low, high in zip(words[::2], words[1::2], strict=False)]
    picked = shuffled(pairs, lanes, [(number // 2, number % 2 * half + lane // 2) for number, lane in picks])
    shifts = ", ".join(str(lane % 2 * 8) for _, lane in picks)
    return f"__builtin_convertvector({picked} >> (u16x{lanes}){{{shifts}}}, {kind})"


def paired_bytes(vectors: Sequence[str], kind: str) -> list[str]:
    """Vectors of 16-bit words that interleave to the same bytes as these do. A lane of each serves two of theirs."""
    low = [f"({kind}){vector} {move}" for move in ("& 255", ">> 8") for vector in vectors]
    high = [f"({kind}){vector} {move}" for move in ("<< 8", "& 0xFF00") for vector in vectors]
    return [f"({first}) | ({second})" for first, second in zip(low[::2], high[1::2], strict=True)]


def phase_among(load: Load, stride: int, values: Sequence[Expr]) -> int | None:
    """The load's place in a run of `stride` elements, if the values are sure to load both ends of that run."""
    sure = walk(*values, enter=lambda node: isinstance(node, Application))
    distances = {x.offset - load.offset for x in sure if isinstance(x, Load) and x.buffer is load.buffer}
    if not (known := [distance for distance in distances if isinstance(distance, int)]) or min(known) > 0:
        return None
    phase = -min(known) % stride
    return phase if stride - 1 - phase <= max(known) else None


def _shuffle(first: str, second: str, places: Sequence[int]) -> str:
    return f"__builtin_shufflevector({first}, {second}, {', '.join(map(str, places))})"


def interleaving_runs(block: Block) -> Iterator[Sequence[Statement]]:
    """The statements one at a time, but together where strided vector stores fill the gaps between each other."""
    place, block = 0, tuple(each for statement in block for each in _over_channels(statement))
    while place < len(block):
        count = _interleaved_count(block[place : place + MOST_VECTORS])
        yield block[place : place + count]
        place += count


def _over_channels(statement: Statement) -> Block:
    """An unrolled loop whose iterations are such stores, as those. Any other statement stays as it is."""
    match statement:
        case For(channel, int(count), LoopKind.UNROLLED, _, (For(body=(Store() as store,)) as vector,)):
            if 1 < count <= MOST_VECTORS and stride_along(store.offset, channel) == 1:
                stores = tuple(replace(vector, body=(store.at({channel: n}),)) for n in range(count))
                return stores if _interleaved_count(stores) == count else (statement,)
    return (statement,)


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
