"""Selection and stable sorting on a CPU, a row at a time. Keys are int32 or int64, and the lowest comes first.

The leading axes of every tensor here are the rows. How many entries of a row count may depend on the data.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from tensorkiln.core.dtypes import I32, I64, U32
from tensorkiln.core.symbolic import Shape, Size, Symbol, at_most, ceil_div, highest, index, maximum, minimum, round_up
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, axes_of, compute
from tensorkiln.kernel.expr import Expr, Index, case, constant, equal, guard, lookup, select
from tensorkiln.kernel.updates import add_update, uninitialized

LONGEST_INSERTION = 24
"""Inserting into so few takes about as long as the empty buckets of a radix sort do."""
_SHORTEST_FILTERED = 256
_CHUNK = 32
"""Keys whose minimum is tested before any of them is."""
_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS

Order = Callable[[Shape, Size], Expr]
"""For a row and a rank: the position of the key that has it."""


@dataclass(frozen=True)
class Entries:
    """The first `length(row)` keys of each row."""

    keys: Tensor
    length: Callable[[Shape], Expr] | None = None
    """None if all of them count."""

    def positions(self, row: Shape) -> tuple[Symbol, dict[Symbol, Expr]]:
        """An axis over them, and what an update must fetch for its extent."""
        if self.length is None:
            return index("entry", self.keys.shape[-1]), {}
        length = index("length", self.keys.shape[-1] + 1)
        return index("entry", length), {length: self.length(row)}


def widened(keys: Tensor) -> Stage:
    dtype = I64 if keys.dtype in (U32, I64) else I32
    return compute("keys", keys.shape, lambda *i: keys[i].cast(dtype))


def lowest(keys: Tensor, count: Size) -> Order:
    """The ranks below `count`. If that is a small part of a long row, most keys are ruled out before any is sorted."""
    length = keys.shape[-1]
    if highest(length) < _SHORTEST_FILTERED or at_most(length, 4 * count):
        return in_order(Entries(keys), count)
    contenders, origin = passing(keys, threshold_for(keys, count, length), count)
    order = in_order(contenders, count)
    return lambda row, rank: origin(row, order(row, rank))


def threshold_for(keys: Tensor, count: Size, crowd: Size) -> Stage:
    """A key that `count` others do not exceed: of the minima of twice as many parts of the row, the median.

    About 1.4 times `count` keys then pass, in a random row. The parts are interleaved, so a sorted row is no worse.
    It is the greatest key of the type if that would not rule out most of the `crowd` that would be sorted otherwise.
    """
    *outer, length = keys.shape
    parts = round_up(maximum(2 * count, 1), 16)
    turn, pays = index("turn", length // parts), minimum(crowd // (2 * parts), 1)
    minima = compute(
        "minima",
        (*outer, parts * pays),
        lambda *i: Reduction(Reducer.MIN, (turn,), keys[*i[:-1], turn * parts + i[-1]]),
    )
    order, none = in_order(Entries(minima), count), Reducer.MIN.identity(keys.dtype)

    def median(*row: Size) -> Expr:
        found = lookup("part", order(row, maximum(count - 1, 0)), parts * pays, lambda at: minima[*row, at])
        return guard([pays - 1, count - 1], found, none)

    return compute("threshold", outer, median)


def passing(keys: Tensor, threshold: Tensor, ties: Size) -> tuple[Entries, Callable[[Shape, Expr], Expr]]:
    """The keys below a row's threshold, in their order, and where each of those was.

    One that equals the threshold passes too, unless `ties` others have passed before it.
    """
    *outer, length = keys.shape
    row, within = axes_of(outer), index("within", _CHUNK)
    minima = compute(
        "chunks",
        (*outer, length // _CHUNK),
        lambda *i: Reduction(Reducer.MIN, (within,), keys[*i[:-1], i[-1] * _CHUNK + within]),
    )
    origins = uninitialized("origins", I32, (*outer, 1 + length))  # How many there are, and then each.
    found = origins[*row, 0]
    add_update(origins, row, (*row, 0), lambda _: constant(I32, 0), row)

    def passes(key: Expr) -> Expr:
        return (key < threshold[row]) | (equal(key, threshold[row]) & (found.cast(I64) < Index(ties)))

    chunk, width, field = index("chunk", ceil_div(length, _CHUNK)), index("width", _CHUNK + 1), index("field", 2)
    step = index("step", width)
    at = chunk * _CHUNK + step
    add_update(
        origins,
        (*row, chunk, step, field),
        (*row, case(field, [found + 1, constant(I32, 0)])),
        lambda _: case(field, [Index(at).cast(I32), found + 1]),
        row,
        {chunk: guard([length // _CHUNK - 1 - chunk], passes(minima[*row, chunk]), True), step: passes(keys[*row, at])},
        {width: Index(length - chunk * _CHUNK)},
    )

    def origin(row: Shape, number: Expr) -> Expr:
        return lookup("passed", number, length, lambda at: origins[*row, 1 + at])

    passed = uninitialized("contenders", keys.dtype, keys.shape)
    entries = Entries(passed, lambda row: origins[*row, 0])
    entry, fetched = entries.positions(row)
    key = lookup("origin", origins[*row, 1 + entry], length, lambda at: keys[*row, at])
    add_update(passed, (*row, entry), (*row, entry), lambda _: key, row, fetched=fetched)
    return entries, origin


def in_order(entries: Entries, count: Size) -> Order:
    """The ranks below `count`."""
    return by_insertion(entries, count) if highest(count) <= LONGEST_INSERTION else by_digits(entries)


def by_insertion(entries: Entries, count: Size, skips: bool = True) -> Order:
    """Keeps the best so far in order. If it `skips` the keys that beat none of them, rows cannot share a vector."""
    keys, (*outer, _) = entries.keys, entries.keys.shape
    origin, key = 0, 1  # In this order, since a slot's new origin depends on its old key.
    best = compute("best", (*outer, count, 2), lambda *_: Reducer.MIN.identity(keys.dtype))
    row, step, field = axes_of(outer), index("step", count), index("field", 2)
    entry, fetched = entries.positions(row)

    def beats(slot: Size) -> Expr:
        return (keys[*row, entry] < best[*row, slot, key]) | (Index(slot) >= Index(entry))

    slot = count - 1 - step  # From the back, so that an entry moves down before it is overwritten.
    above = maximum(slot - 1, 0)

    def inserted(present: Expr) -> Expr:
        own = case(field, [Index(entry).cast(keys.dtype), keys[*row, entry]])
        stays = select(beats(slot), own, present)
        return guard([slot - 1], select(beats(above), best[*row, above, field], stays), stays)

    conditions = {entry: guard([count - 1], beats(maximum(count - 1, 0)), False)} if skips else {}
    add_update(best, (*row, entry, step, field), (*row, slot, field), inserted, row, conditions, fetched)
    return lambda row, rank: best[*row, rank, origin]


def by_digits(entries: Entries) -> Order:
    """A radix sort of the positions, from the least significant byte to the last in which the keys differ."""
    keys, (*outer, room) = entries.keys, entries.keys.shape
    row, digits = axes_of(outer), keys.dtype.bytes
    entry, fetched = entries.positions(row)

    def digit(key: Expr, place: Size) -> Expr:
        return ((key ^ keys.dtype.limits[0]) >> Index(place * _DIGIT_BITS).cast(key.dtype)) & (_BUCKETS - 1)

    counts = compute("counts", (*outer, digits, _BUCKETS), lambda *_: constant(I32, 0))
    place = index("place", digits)
    own_digit = digit(keys[*row, entry], place)
    add_update(counts, (*row, entry, place), (*row, place, own_digit), lambda count: count + 1, row, fetched=fetched)

    def alike(row: Shape, key: Expr, place: int) -> Expr:
        return lookup("digit", digit(key, place), _BUCKETS, lambda at: counts[*row, place, at])

    def places_needed(*row: Size) -> Expr:
        length = (entries.length(row) if entries.length else Index(room)).cast(I32)
        first = guard([room - 1], keys[*row, 0], 0)
        needs = (select(alike(row, first, n) < length, constant(I32, n + 1), 0) for n in range(digits))
        return reduce(Reducer.MAX.combine, needs)

    needed = compute("needed", outer, places_needed)
    places = index("places", digits + 1)
    place, bucket, cursors = index("place", places), index("bucket", _BUCKETS - 1), digits * _BUCKETS
    # Where the next entry of each bucket goes, and then two orders, of which each pass reads one and writes the other.
    state = uninitialized("sorting", I32, (*outer, cursors + 2 * room))
    passes, at = {places: needed[row]}, place * _BUCKETS + bucket
    add_update(state, (*row, place), (*row, place * _BUCKETS), lambda _: constant(I32, 0), row, fetched=passes)
    end = state[*row, at] + counts[*row, place, bucket]
    add_update(state, (*row, place, bucket), (*row, at + 1), lambda _: end, row, fetched=passes)
    own = Index(entry).cast(I32)
    add_update(state, (*row, entry), (*row, cursors + entry), lambda _: own, (*row, entry), fetched=fetched)

    origin, chosen, rank, field = axes_of({"origin": room, "chosen": _BUCKETS, "rank": room, "field": 2})
    cursor, moved = place * _BUCKETS + chosen, cursors + (place + 1) % 2 * room + rank
    add_update(
        state,
        (*row, place, entry, field),
        (*row, moved + field * (cursor - moved)),
        lambda _: case(field, [Index(origin), Index(rank + 1)]).cast(I32),
        row,
        fetched={
            **fetched,
            **passes,
            origin: state[*row, cursors + place % 2 * room + entry],
            chosen: digit(keys[*row, origin], place),
            rank: state[*row, cursor],
        },
    )

    def order(row: Shape, rank: Size) -> Expr:
        at = minimum(rank, room - 1)
        return lookup("side", needed[row] & 1, 2, lambda side: state[*row, cursors + side * room + at])

    return order
