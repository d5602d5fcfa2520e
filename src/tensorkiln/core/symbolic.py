"""Symbolic integers: the one algebra behind tensor dimensions, loop indices and addresses.

A `Size` is a Python int or a polynomial over atoms. An atom is a bounded `Symbol`, or a quotient,
remainder, minimum or maximum that the bounds could not remove. Polynomials are interned in a
canonical form, so `==` means "written the same", which implies equal values. Order is never
guessed: `at_most` says whether it can be proved.

Division rounds down, and is defined for positive divisors only.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

_CACHE_ENTRIES = 1 << 16
_PROOF_GOALS = 200
"""Minima and maxima fork a proof. Past this many goals, the answer is "not proved"."""
_LONGEST_FORMULA = 1000
"""A longer one is printed as its hash, since text doubles with each step that uses a size twice."""

_interned: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_serials = itertools.count()
_P = TypeVar("_P", bound="Polynomial")


class Polynomial:
    """A sum of products of atoms that is not constant. Make one with arithmetic on a `symbol`."""

    terms: Terms
    symbols: frozenset[Symbol]
    lowest: int
    highest: int
    digest: int
    """A hash of the structure that is the same in every process, so that printed order is too."""
    depth: int
    """Greater than that of everything it is defined by, bounds included. Proofs go deepest first."""

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _combine(self, other, 1)

    __radd__ = __add__

    def __sub__(self, other: Size) -> Size:
        return _combine(self, other, -1)

    def __rsub__(self, other: Size) -> Size:
        return _combine(other, self, -1)

    def __neg__(self) -> Size:
        return _combine(0, self, -1)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _multiply(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling goes through the constructors, so that it gives the interned object."""
        return from_terms, (self.terms,)

    def __repr__(self) -> str:
        return format_terms(self, _format_atom)


class Atom(Polynomial):
    rank: tuple[int, int]

    def _start(self, digest: int, lowest: int, highest: int, *parts: Size) -> None:
        self.terms = {(self,): 1}
        self.digest, self.lowest, self.highest = digest, lowest, highest
        self.depth = 1 + max((part.depth for part in parts if isinstance(part, Polynomial)), default=0)
        self.rank = (digest, next(_serials))


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Symbol(Atom):
    """An unknown from `low` to `high` inclusive. `typical` may steer a heuristic, never a proof."""

    def __init__(self, name: str, low: Size, high: Size, typical: int | None) -> None:
        self.name, self.low, self.high, self.typical = name, low, high, typical
        self.symbols = frozenset((self,))
        self._start(zlib.crc32(name.encode(errors="replace")), lowest(low), highest(high), low, high)

    def __reduce__(self) -> tuple[Any, ...]:
        return symbol, (self.name, self.low, self.high, self.typical)


class Binary(Atom):
    """An atom with two operands."""

    def __init__(self, left: Size, right: Size) -> None:
        self.left, self.right = left, right
        self.symbols = symbols_of(left) | symbols_of(right)
        digest = hash((zlib.crc32(type(self).__name__.encode()), _digest(left), _digest(right)))
        self._start(digest, *self._range(lowest(left), highest(left), lowest(right), highest(right)), left, right)

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (type(self), self.left, self.right)

    @staticmethod
    def _range(a: int, b: int, c: int, d: int) -> tuple[int, int]:
        """The range of the result, for a left operand in [a, b] and a right one in [c, d]."""
        raise NotImplementedError

    @staticmethod
    def apply(left: Size, right: Size) -> Size:
        raise NotImplementedError


class Quotient(Binary):
    @staticmethod
    def _range(a: int, b: int, c: int, d: int) -> tuple[int, int]:
        corners = [x // max(y, 1) for x in (a, b) for y in (c, d)]
        return min(corners), max(corners)

    @staticmethod
    def apply(left: Size, right: Size) -> Size:
        return _divide(left, right)[0]


class Remainder(Binary):
    @staticmethod
    def _range(a: int, b: int, c: int, d: int) -> tuple[int, int]:
        return 0, max(min(b, d - 1) if a >= 0 else d - 1, 0)

    @staticmethod
    def apply(left: Size, right: Size) -> Size:
        return _divide(left, right)[1]


class Minimum(Binary):
    @staticmethod
    def _range(a: int, b: int, c: int, d: int) -> tuple[int, int]:
        return min(a, c), min(b, d)

    @staticmethod
    def apply(left: Size, right: Size) -> Size:
        return minimum(left, right)


class Maximum(Binary):
    @staticmethod
    def _range(a: int, b: int, c: int, d: int) -> tuple[int, int]:
        return max(a, c), max(b, d)

    @staticmethod
    def apply(left: Size, right: Size) -> Size:
        return maximum(left, right)


class _Sum(Polynomial):
    def __init__(self, items: frozenset[tuple[Monomial, int]]) -> None:
        self.terms = dict(sorted(items, key=lambda item: _monomial_order(item[0]), reverse=True))
        atoms = {atom for monomial in self.terms for atom in monomial}
        self.symbols = frozenset().union(*(atom.symbols for atom in atoms))
        self.depth = max(atom.depth for atom in atoms)
        self.digest = hash(tuple((factor, *(atom.digest for atom in m)) for m, factor in self.terms.items()))
        self.lowest = self.highest = 0
        for monomial, factor in self.terms.items():
            low = high = factor
            for atom in monomial:
                corners = (low * atom.lowest, low * atom.highest, high * atom.lowest, high * atom.highest)
                low, high = min(corners), max(corners)
            self.lowest += low
            self.highest += high


def _intern(kind: type[_P], *fields: Hashable) -> _P:
    key = (kind, *fields)
    found: _P | None = _interned.get(key)
    if found is None:
        found = _interned.setdefault(key, kind(*fields))
    return found


def symbol(name: str, low: Size, high: Size, typical: int | None = None) -> Symbol:
    """The unknown with this name and these bounds. Two calls with equal arguments mean the same unknown."""
    return _intern(Symbol, name, low, high, typical)


@lru_cache(_CACHE_ENTRIES, typed=True)
def index(name: str, extent: Size) -> Symbol:
    """An unknown position on an axis of this extent."""
    return symbol(name, 0, extent - 1)


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Polynomial) else {(): size} if size else {}


def symbols_of(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Polynomial) else frozenset()


def sorted_symbols(sizes: Iterable[Size]) -> tuple[Symbol, ...]:
    """Those of all the sizes, in an order that is the same in every process."""
    return tuple(sorted({symbol for size in sizes for symbol in symbols_of(size)}, key=lambda symbol: symbol.rank))


def lowest(size: Size) -> int:
    return size.lowest if isinstance(size, Polynomial) else size


def highest(size: Size) -> int:
    return size.highest if isinstance(size, Polynomial) else size


def _digest(size: Size) -> int:
    return size.digest if isinstance(size, Polynomial) else size


def _monomial_order(monomial: Monomial) -> tuple[int, list[tuple[int, int]]]:
    return len(monomial), [atom.rank for atom in monomial]


def from_terms(terms: Terms) -> Size:
    items = [item for item in terms.items() if item[1]]
    if not items:
        return 0
    if len(items) == 1:
        monomial, factor = items[0]
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return _intern(_Sum, frozenset(items))


@lru_cache(_CACHE_ENTRIES)
def _combine(a: Size, b: Size, sign: int) -> Size:
    terms = dict(terms_of(a))
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return from_terms(terms)


@lru_cache(_CACHE_ENTRIES)
def _multiply(a: Size, b: Size) -> Size:
    terms: Terms = {}
    for (left, f), (right, g) in itertools.product(terms_of(a).items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right, key=lambda atom: atom.rank)) if left and right else left or right
        terms[monomial] = terms.get(monomial, 0) + f * g
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def floor_div(size: Size, divisor: Size) -> Size:
    """`size // divisor`, with a negated size rounded up instead, so that `n + (-n) % m` comes out as `round_up`."""
    rest = size % divisor
    is_negated = isinstance(rest, Remainder) and at_most(rest.left, divisor)
    return -ceil_div(-size, divisor) if is_negated else size // divisor


def modulo(size: Size, divisor: Size) -> Size:
    """`size % divisor`, in the form that cancels when a model pads an axis with it and then divides that axis."""
    rest = size % divisor
    return rest if isinstance(rest, int) else size - divisor * floor_div(size, divisor)


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


@lru_cache(_CACHE_ENTRIES, typed=True)
def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _extremum(Minimum, a, b)


@lru_cache(_CACHE_ENTRIES, typed=True)
def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _extremum(Maximum, a, b)


def _extremum(kind: type[Minimum | Maximum], a: Size, b: Size) -> Size:
    """A clamp that a constant one makes needless is dropped: `max(0, max(0, n - 2) - 2)` is `max(0, n - 4)`."""
    for limit, clamped in ((a, b), (b, a)):
        inner = clamped - terms_of(clamped).get((), 0)
        if isinstance(limit, int) and isinstance(inner, kind):
            sides = inner.left + (clamped - inner), inner.right + (clamped - inner)
            for needless, kept in (sides, sides[::-1]):
                if isinstance(needless, int):
                    return kind.apply(kind.apply(limit, needless), kept)
    return _intern(kind, *sorted((a, b), key=_digest))


def largest(sizes: Iterable[Size]) -> Size:
    return reduce(maximum, sizes)


def linear_in(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`(slope, rest)` with `size == slope * atom + rest`, or None if a term holds the atom twice.

    Atoms that have this one inside them count as independent of it.
    """
    slope: Terms = {}
    rest: Terms = {}
    for monomial, factor in terms_of(size).items():
        if atom not in monomial:
            rest[monomial] = factor
        elif monomial.count(atom) == 1:
            slope[tuple(other for other in monomial if other is not atom)] = factor
        else:
            return None
    return from_terms(slope), from_terms(rest)


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` is proved for all values of the symbols. False means false or unknown."""
    difference = b - a
    return lowest(difference) >= 0 or (highest(difference) >= 0 and _proves_nonnegative(difference))


@lru_cache(_CACHE_ENTRIES)
def _proves_nonnegative(claim: Size) -> bool:
    goals = itertools.count()

    def holds(size: Size) -> bool:
        """Replace the deepest atom by whichever of its bounds makes the size smaller."""
        if lowest(size) >= 0 or highest(size) < 0 or next(goals) > _PROOF_GOALS:
            return lowest(size) >= 0
        atom = max((atom for monomial in terms_of(size) for atom in monomial), key=lambda atom: atom.depth)
        if (line := linear_in(size, atom)) is None:
            return False
        slope, rest = line
        rises = holds(slope)
        if not rises and not holds(-slope):
            is_flag = atom.highest - atom.lowest == 1
            return is_flag and holds(slope * atom.lowest + rest) and holds(slope * atom.highest + rest)
        match atom:
            case Symbol(low=low, high=high):
                return holds(slope * (low if rises else high) + rest)
            case Quotient(left=left, right=right):
                # An integer is not negative when `right` times it is above `-right`.
                found = holds(slope * (left - right + 1 if rises else left) + right * rest + right - 1)
            case Remainder(right=right):
                found = not rises and holds(slope * (right - 1) + rest)
            case Binary(left=left, right=right):
                combine = all if rises == isinstance(atom, Minimum) else any
                found = combine(holds(slope * operand + rest) for operand in (left, right))
        return found or holds(slope * (atom.lowest if rises else atom.highest) + rest)

    # Most claims that have no proof are false, and an example shows that far sooner than the search gives up.
    return all(value is None or value >= 0 for value in _examples(claim)) and holds(claim)


@lru_cache(_CACHE_ENTRIES)
def _examples(size: Size) -> tuple[int | None, ...]:
    """Its values at three settings of the symbols: small, typical and large. None where a setting is impossible."""
    if isinstance(size, Symbol):
        ranges = zip(_examples(size.low), _examples(size.high), strict=True)
        large = size.highest if size.typical is None else 5 * size.typical + 3
        wanted = (0, typical(size) + 1, large)
        return tuple(
            None if low is None or high is None or low > high else min(max(value, low), high)
            for value, (low, high) in zip(wanted, ranges, strict=True)
        )
    if isinstance(size, Binary):
        least = 1 if isinstance(size, Quotient | Remainder) else -math.inf
        pairs = zip(_examples(size.left), _examples(size.right), strict=True)
        return tuple(None if a is None or b is None or b < least else lowest(size.apply(a, b)) for a, b in pairs)
    totals: list[int | None] = [0, 0, 0]
    for monomial, factor in terms_of(size).items():
        for n, values in enumerate(zip(totals, *map(_examples, monomial), strict=True)):
            known = [value for value in values if value is not None]
            totals[n] = known[0] + math.prod(known[1:], start=factor) if len(known) == len(values) else None
    return tuple(totals)


def _is_below(size: Size, bound: Size) -> bool:
    return at_most(0, size) and at_most(size, bound - 1)


@lru_cache(_CACHE_ENTRIES)
def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """The quotient and remainder, with whole multiples of the divisor taken out of the atoms."""
    if highest(divisor) < 1:
        return size, 0  # Reached only on an empty axis, where nothing is evaluated.
    whole, rest = _long_division(size, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return whole, rest
    if len(terms_of(divisor)) > 1:
        whole, rest = 0, size  # Long division by a sum leaves a remainder that is no simpler.
        if _is_below(size, divisor):
            return 0, size
    if isinstance(divisor, int):
        if (period := lowest(rest) // divisor) == highest(rest) // divisor:
            return whole + period, rest - period * divisor
        # (g * u + v) / (g * d) is u / d when v is below g.
        for common in sorted({math.gcd(f, divisor) for m, f in terms_of(rest).items() if m} - {1}, reverse=True):
            coarse, fine = _long_division(rest, common)
            if _is_below(fine, common):
                quotient, remainder = _divide(coarse, divisor // common)
                return whole + quotient, remainder * common + fine
    constant = terms_of(rest).get((), 0)
    inner = rest - constant
    if isinstance(inner, Quotient):
        quotient = _divide(inner.left + constant * inner.right, inner.right * divisor)[0]
    else:
        quotient = _intern(Quotient, rest, divisor)
    if isinstance(inner, Remainder) and _long_division(inner.right, divisor)[1] == 0:
        return whole + quotient, _divide(inner.left + constant, divisor)[1]
    return whole + quotient, _intern(Remainder, rest, divisor)


def _long_division(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `size == whole * divisor + rest`; the divisor's first term divides no term of `rest`."""
    if isinstance(divisor, int):
        terms = terms_of(size)
        multiple = from_terms({m: f // divisor for m, f in terms.items() if not m or f % divisor == 0})
        return multiple, size - multiple * divisor
    leading, scale = next(iter(divisor.terms.items()))
    whole: Size = 0
    while True:
        for monomial, factor in terms_of(size).items():
            if factor % scale == 0 and all(monomial.count(atom) >= leading.count(atom) for atom in leading):
                break
        else:
            return whole, size
        others = list(monomial)
        for atom in leading:
            others.remove(atom)
        term = from_terms({tuple(others): factor // scale})
        whole, size = whole + term, size - term * divisor


@lru_cache(_CACHE_ENTRIES)
def recombine(size: Size) -> Size:
    """Turn each `n * (x // n) + x % n` back into `x`, so that an address shows its true strides."""
    atoms = _binary_atoms(size)
    for atom in atoms:
        if isinstance(atom, Remainder) and len(atoms) > 1 and (line := linear_in(size, atom)):
            joined = line[0] * (atom.left - atom.right * (atom.left // atom.right)) + line[1]
            if len(_binary_atoms(joined)) < len(atoms):
                return recombine(joined)
    return size


def _binary_atoms(size: Size) -> list[Binary]:
    return list(dict.fromkeys(atom for monomial in terms_of(size) for atom in monomial if isinstance(atom, Binary)))


class Substitution:
    """Replaces symbols all at once, and simplifies. It remembers its results, so keep it for a whole DAG."""

    def __init__(self, values: Mapping[Symbol, Size]) -> None:
        self.symbols = frozenset(values)
        self._results: dict[Polynomial, Size] = dict(values.items())

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, Polynomial) or self.symbols.isdisjoint(size.symbols):
            return size
        if size not in self._results:
            if isinstance(size, Binary):
                self._results[size] = size.apply(self(size.left), self(size.right))
            else:
                terms: Terms = {}
                for monomial, factor in size.terms.items():
                    for part, scale in terms_of(product(map(self, monomial))).items():
                        terms[part] = terms.get(part, 0) + factor * scale
                self._results[size] = recombine(from_terms(terms))
        return self._results[size]


def typical(size: Size) -> int:
    """The value at each symbol's typical size: an estimate for cost models."""
    return size if isinstance(size, int) else _typical(size)


@lru_cache(_CACHE_ENTRIES)
def _typical(size: Polynomial) -> int:
    value = Substitution({s: typical(s.high) if s.typical is None else s.typical for s in size.symbols})(size)
    assert isinstance(value, int)
    return value


def format_terms(size: Size, format_atom: Callable[[Atom], str]) -> str:
    text = ""
    for monomial, factor in terms_of(size).items():
        factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [format_atom(atom) for atom in monomial]
        text += (" - " if factor < 0 else " + ") + "*".join(factors)
    return text[3:] if text.startswith(" +") else f"-{text[3:]}" if text else "0"


@lru_cache(_CACHE_ENTRIES)
def _format_atom(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name if atom.name.replace(".", "_").isidentifier() else repr(atom.name)
    assert isinstance(atom, Binary)
    text = _format_binary(atom)
    return text if len(text) <= _LONGEST_FORMULA else f"formula_{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _format_binary(atom: Binary) -> str:
    if isinstance(atom, Minimum | Maximum):
        return f"{'min' if isinstance(atom, Minimum) else 'max'}({atom.left}, {atom.right})"
    left, right = (f"({part})" if isinstance(part, _Sum) else part for part in (atom.left, atom.right))
    return f"({left} {'//' if isinstance(atom, Quotient) else '%'} {right})"
