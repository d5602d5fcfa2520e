"""Loads at positions that each lane takes from data. Only the loads themselves need go lane by lane."""

from __future__ import annotations

from tensorkiln.codegen.cpu.positions import fits_int32
from tensorkiln.core.dtypes import I8, I16, I32, I64, U8, U16
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Substitution, Symbol, lowest
from tensorkiln.kernel.expr import Expr, Index, Load, Lookup, Opcode, Operation, apply, transform


def with_lookups_inside(lookup: Lookup) -> Expr:
    """If a lookup is of a formula, as it is of an inlined stage: that formula of lookups, which has a vector form."""
    values, body = lookup.chain
    if not isinstance(body, Operation | Index) or not all(map(_is_plain, values)):
        return lookup

    def is_formula(node: Expr) -> bool:
        return isinstance(node, Operation)

    def looked_up(node: Expr) -> Expr:
        if is_formula(node):
            return node
        for position, value in reversed(values.items()):
            slope = stride_along(node.size, position) if isinstance(node, Index) else None
            if isinstance(node, Index) and isinstance(slope, int) and slope and len(values) == 1:
                node = Index(node.size - slope * position) + _clamped(value, position).cast(I64) * slope
            elif position in node.symbols:
                node = Lookup(node.dtype, position, value, node)
        return node

    return transform(body, looked_up, is_formula)


def gather_parts(lookup: Lookup, lane: Symbol) -> tuple[Load, Expr] | None:
    """A load at positions from data, as one that is the same in all lanes and each lane's distance from it.

    The distances mean nothing if an axis is empty.
    """
    values, load = lookup.chain
    if not isinstance(load, Load) or any(not values.keys().isdisjoint(value.symbols) for value in values.values()):
        return None
    first = Substitution({lane: 0} | dict.fromkeys(values, 0))(load.offset)
    distance = load.offset - first
    dtype = I32 if fits_int32(distance) else I64
    offsets = Index(Substitution(dict.fromkeys(values, 0))(distance)).cast(dtype)
    for position, value in values.items():
        if (slope := stride_along(distance, position)) is None or not fits_int32(position):
            return None
        offsets = offsets + _clamped(value, position).cast(dtype) * Index(slope).cast(dtype)
    return Load(load.dtype, load.buffer, first), offsets


def is_table_of_bytes(load: Load, offsets: Expr) -> bool:
    """Whether the parts of a gather are those of a whole table of 256 bytes, which four of AVX-512's registers hold."""
    return load.dtype in (I8, U8) and load.buffer.size == 256 and load.offset == 0 and offsets.dtype == I32


def _is_plain(position: Symbol) -> bool:
    """Whether its axis is never empty, and int32 holds it."""
    return lowest(position.high) >= 0 and fits_int32(position)


def _clamped(value: Expr, position: Symbol) -> Expr:
    """As int32. It is compared in that type too, if it was widened from one that fits."""
    match value:
        case Operation(Opcode.CAST, _, (narrow,)) if narrow.dtype in (I8, U8, I16, U16, I32):
            value = narrow.cast(I32)
    return apply(Opcode.MIN, apply(Opcode.MAX, value, 0), Index(position.high).cast(value.dtype)).cast(I32)
