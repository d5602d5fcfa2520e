"""A loop cut into its interior, which runs in whole vectors with no boundary conditions, and its scalar edges.

The interior is where each guard, clamp and wrap-around goes the way that it does in the middle of the loop. Its first
and last vectors are shifted inwards to fit, so they compute a few elements again, and no lane needs a mask.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice

from tensorkiln.core.indexing import with_remainders
from tensorkiln.core.symbolic import (
    Atom,
    Quotient,
    Remainder,
    Size,
    Substitution,
    Symbol,
    at_most,
    ceil_div,
    highest,
    index,
    linear_in,
    lowest,
    maximum,
    minimum,
    symbol,
    symbols_of,
    terms_of,
)
from tensorkiln.kernel.expr import Expr, Load, Lookup, walk
from tensorkiln.kernel.likely import Likely
from tensorkiln.kernel.partition import segments
from tensorkiln.kernel.spans import Span
from tensorkiln.kernel.statements import Block, For, If, Let, LoopKind, Prefetch, StartPrefetch, Statement, Store, when

_MOST_STORES = 32
_PREFETCH_BYTES = 4096
"""A hardware prefetcher stops at each page, and starts afresh after each of a group's other stages."""


def in_whole_vectors(variable: Symbol, origin: Size, lanes: int, body: Block) -> Block | None:
    """The loop of `variable` over `body`, or None unless that is only stores once it is unrolled.

    The loop starts at `origin` on its axis. Where an index takes a remainder such as `x % 2`, vectors start at even
    positions on the axis, so that each lane's remainder is a constant.
    """
    interior = _Interior(variable)
    stores = interior.stores(body)
    if not stores or len(stores) > _MOST_STORES:
        return None
    extent, period = variable.high + 1, _period(stores, variable, lanes)
    if period == 1 and not interior.has_edges and extent % lanes == 0:
        vector = index(f"{variable.name}.vector", extent // lanes)
        moved = (
            *interior.prefetches(stores, vector * lanes, lanes),
            *_vectors(stores, variable, vector * lanes, lanes),
        )
        return (For(vector, extent // lanes, LoopKind.SERIAL, 1, moved),)

    # From here on, positions are on the axis, and count periods.
    origin, step, block = origin if period > 1 else 0, lanes // period, list[Statement]()
    start = _named(f"{variable.name}.start", ceil_div(origin + interior.start, period), block)
    stop = _named(f"{variable.name}.stop", (origin + interior.stop) // period, block)
    margin = stop - start - step
    if not at_most(margin, -1):
        on_grid = start - (start - origin // period) % step
        count = ceil_div(stop - on_grid, step)
        vector, moves = index(f"{variable.name}.vector", count), list[Statement]()
        first = _named(f"{variable.name}.first", minimum(maximum(on_grid + vector * step, start), stop - step), moves)
        repeating = [replace(store, may_repeat=True) for store in stores]
        moves += interior.prefetches(stores, first * period - origin, lanes)
        moves += _vectors(repeating, variable, first * period - origin, lanes)
        block += when([margin], (For(vector, count, LoopKind.SERIAL, 1, tuple(moves)),))
    if period == 1 and not interior.has_edges:
        short = tuple(For(variable, extent, LoopKind.VECTOR, lanes, (store,)) for store in stores)
        block += () if at_most(0, margin) else when([-1 - margin], short)
    else:
        done = _named(f"{variable.name}.done", (stop - start) * period * _flag(margin), block)
        edge = index(f"{variable.name}.edge", extent - done)
        position = edge + done * _flag(edge - (start * period - origin))
        block.append(For(edge, extent - done, LoopKind.SERIAL, 1, (Let(variable, position), *body)))
    return (If((), tuple(block)),)


def in_segments(variable: Symbol, origin: Size, lanes: int, body: Block) -> Block | None:
    """The same for each segment between the guards of a concatenation, since any of its parts may be long."""
    match body:
        case (Store() as store,):
            parts = list(islice(segments(variable, Span.whole(variable.high + 1), store.value), _MOST_STORES + 1))
        case _:
            parts = []
    if not 1 < len(parts) <= _MOST_STORES:
        return in_whole_vectors(variable, origin, lanes, body)
    block: list[Statement] = []
    for number, (span, value) in enumerate(parts):
        name = f"{variable.name}.part{number}"
        start, at = _named(f"{name}.from", span.start, block), index(name, _named(f"{name}.length", span.extent, block))
        vectors = in_whole_vectors(at, origin + start, lanes, (replace(store, value=value).at({variable: start + at}),))
        assert vectors
        block += vectors
    return (If((), tuple(block)),)


def _flag(margin: Size) -> Size:
    """1 where the margin is not negative, else 0."""
    return minimum(maximum(margin + 1, 0), 1)


def _named(name: str, value: Size, block: list[Statement]) -> Size:
    """A symbol for the value, which keeps the formulas that use it short, and their proofs quick."""
    if isinstance(value, int | Symbol):
        return value
    block.append(let := Let(symbol(name, lowest(value), highest(value)), value))
    return let.variable


def _vectors(stores: list[Store], variable: Symbol, first: Size, lanes: int) -> Block:
    lane = index(f"{variable.name}.lane", lanes)
    return tuple(For(lane, lanes, LoopKind.VECTOR, lanes, (store.at({variable: first + lane}),)) for store in stores)


def _period(stores: list[Store], variable: Symbol, lanes: int) -> int:
    """The largest power of two, up to a vector, that the variable is divided by."""
    sizes = {size for node in walk(*(store.value for store in stores)) for size in node.sizes}
    divisors = (
        atom.right
        for size in (*sizes, *(store.offset for store in stores))
        for atom in _atoms_of(size, variable)
        if isinstance(atom, Quotient | Remainder)
    )
    return max((divisor for divisor in divisors if isinstance(divisor, int) and lanes % divisor == 0), default=1)


def _atoms_of(size: Size, variable: Symbol) -> Iterator[Atom]:
    """Those of its terms that the variable moves."""
    return iter(dict.fromkeys(atom for monomial in terms_of(size) for atom in monomial if variable in atom.symbols))


class _Interior:
    """Simplifies statements, and narrows the range of the variable to where that is right."""

    def __init__(self, variable: Symbol) -> None:
        self._variable, self._extent = variable, variable.high + 1
        self._starts: dict[Size, None] = {0: None}
        self._stops: dict[Size, None] = {self._extent: None}
        self._likely = Likely(variable, self._assume)
        self._from_data: set[Symbol] = set()

    @property
    def start(self) -> Size:
        return reduce(maximum, _outermost(self._starts, 1))

    @property
    def stop(self) -> Size:
        return reduce(minimum, _outermost(self._stops, -1))

    @property
    def has_edges(self) -> bool:
        return self.start != 0 or self.stop != self._extent

    def stores(self, block: Block) -> list[Store] | None:
        """The block as straight-line code, if it has such a form."""
        match block:
            case (If(margins, then),) if all(map(self._assume, margins)):
                return self.stores(then)
        stores = _unrolled(block)
        return stores and [self._store(store) for store in stores]

    def prefetches(self, stores: list[Store], first: Size, lanes: int) -> Iterator[Statement]:
        """For each whole tensor that the vector at `first` streams through, from the furthest row that it loads."""
        places = (x for x in walk(*(store.value for store in stores), enter=_is_direct) if isinstance(x, Load))
        moving = (place for place in places if self._variable in place.symbols and not place.buffer.is_padded)
        furthest = {x.buffer: x.offset for x in sorted(moving, key=lambda place: self._likely.middle(place.offset))}
        for buffer, offset in furthest.items():
            step = Substitution({self._variable: self._variable + lanes})(offset) - offset
            ahead = _PREFETCH_BYTES // buffer.dtype.bytes
            if isinstance(step, int) and 0 < step <= 4 * lanes and highest(self._extent) * step >= ahead * lanes:
                yield StartPrefetch(buffer, Substitution({self._variable: first})(offset) + ahead)
                yield Prefetch(buffer, step * buffer.dtype.bytes)

    def _store(self, store: Store) -> Store:
        self._from_data |= {node.position for node in walk(store.value) if isinstance(node, Lookup)}
        return replace(store, offset=self._likely.size(store.offset), value=self._likely.value(store.value))

    def _assume(self, margin: Size) -> bool:
        """Keep to where the margin is not negative, if that can be solved for the variable before the loop."""
        if not self._from_data.isdisjoint(symbols_of(margin)):
            return False
        margin = with_remainders(margin)
        for atom in _atoms_of(margin, self._variable):
            line = linear_in(margin, atom)
            if isinstance(atom, Remainder) and isinstance(atom.right, int) and line and isinstance(line[0], int):
                if atom.right > 4:
                    return False
                margin = line[1] + min(line[0] * (atom.right - 1), 0)
        match list(_atoms_of(margin, self._variable)):
            case [atom] if (line := linear_in(margin, atom)) and isinstance(slope := line[0], int):
                limit = -(line[1] // slope) if slope > 0 else line[1] // -slope + 1
            case _:
                return False
        if atom is self._variable:
            (self._starts if slope > 0 else self._stops)[limit] = None
            return True
        if isinstance(atom, Quotient) and self._variable not in symbols_of(atom.right):
            return self._assume(atom.left - limit * atom.right if slope > 0 else limit * atom.right - 1 - atom.left)
        return False


def _is_direct(node: Expr) -> bool:
    return not isinstance(node, Lookup)


def _unrolled(block: Block) -> list[Store] | None:
    stores: list[Store] = []
    for statement in block:
        match statement:
            case Store():
                stores.append(statement)
            case For(kind=LoopKind.UNROLLED, extent=int(count)) if body := _unrolled(statement.body):
                stores += [store.at({statement.variable: n}) for n in range(count) for store in body]
            case _:
                return None
    return stores


def _outermost(limits: dict[Size, None], direction: int) -> list[Size]:
    """Of limits that differ by a constant, only the one that lies furthest in this direction counts."""
    shifts: dict[Size, int] = {}
    for limit in limits:
        shift = terms_of(limit).get((), 0)
        shifts[limit - shift] = direction * max(direction * shift, direction * shifts.get(limit - shift, shift))
    return [base + shift for base, shift in shifts.items()]
