"""In front of a transposed loop: square tiles, loaded along that loop and turned so that rows lie along the lanes."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.codegen.cpu.shuffles import MOST_VECTORS
from tensorkiln.codegen.scopes import Scopes
from tensorkiln.core.dtypes import BOOL
from tensorkiln.core.indexing import stride_along
from tensorkiln.kernel.expr import Application, Load, walk
from tensorkiln.kernel.statements import WIDEST_VECTOR_BYTES, Buffer, For, Store

_SEGMENT_BYTES = 16
"""On x86, an instruction that interleaves two vectors does so within each part of this length."""


def load_transposed(scopes: Scopes, loop: For, iteration: str, name_of: Callable[[Buffer], str]) -> dict[Load, str]:
    """For each load that gains by it, its vector in an iteration of the loop, which is an element of an array."""
    (vector,) = loop.body
    assert isinstance(vector, For)
    (store,) = vector.body
    assert isinstance(store, Store)
    tiles = {}
    for load in walk(store.value, enter=lambda node: isinstance(node, Application)):  # No guard may protect it.
        if isinstance(load, Load) and load.buffer is not store.buffer:
            step, stride = (stride_along(load.offset, each.variable) for each in (loop, vector))
            if step in (1, -1) and (not isinstance(stride, int) or abs(stride) >= MOST_VECTORS):
                first = 0 if step == 1 else loop.extent - 1
                start = load.at({loop.variable: first})
                row = iteration if step == 1 else f"{scopes.size(first)} - {iteration}"
                tiles[load] = f"{_load_tile(scopes, start, name_of(load.buffer), loop, vector)}[{row}]"
    return tiles


def _load_tile(scopes: Scopes, load: Load, buffer: str, loop: For, vector: For) -> str:
    lanes, tile, row = vector.width, scopes.fresh("tile"), scopes.fresh("row")
    kind = f"{'u8' if load.dtype == BOOL else load.dtype.storage}x{lanes}"
    rows = f"#pragma GCC unroll {lanes}", f"for (int64_t {row} = 0; {row} < {lanes}; {row}++)"
    count, length = scopes.size(vector.extent), scopes.size(loop.extent)
    scopes.line(f"{kind} {tile}[{lanes}];")
    with scopes.block(*rows):
        # The rows of the lanes that do not count repeat the last one that does.
        scopes.bind(vector.variable, row if vector.extent == lanes else f"tk_min({row}, {count} - 1)")
        address = f"&{buffer}[{scopes.size(load.offset)}]"
        if loop.extent == lanes or (load.buffer.is_padded and lanes * load.dtype.bytes <= WIDEST_VECTOR_BYTES):
            scopes.line(f"{tile}[{row}] = TK_LOAD({kind}, {address});")
        else:
            scopes.line(f"{tile}[{row}] = TK_LOAD_SOME({kind}, {address}, {length});")
    for distance in (1 << bit for bit in reversed(range(lanes.bit_length() - 1))):
        with scopes.block(*rows):
            scopes.line(f"if ({row} & {distance}) continue;")
            scopes.line(f"const {kind} upper = {tile}[{row}], lower = {tile}[{row} + {distance}];")
            for half in (0, 1):
                places = ", ".join(map(str, _exchange(lanes, _SEGMENT_BYTES // load.dtype.bytes, distance, half)))
                scopes.line(f"{tile}[{row} + {half * distance}] = __builtin_shufflevector(upper, lower, {places});")
    return tile


def _exchange(lanes: int, segment: int, distance: int, half: int) -> list[int]:
    """The lanes of two rows, this far apart, that make up the first or the second of them in the next round.

    Rounds at a distance of whole segments swap those across the diagonal. The others transpose within the segments.
    """
    segment = min(segment, lanes)
    if distance >= segment:
        return [(lane & ~distance) + half * distance + lanes * bool(lane & distance) for lane in range(lanes)]
    starts = (lane - lane % segment + half * segment // 2 for lane in range(lanes))
    return [start + lane % segment // 2 + lanes * (lane % 2) for lane, start in enumerate(starts)]
