"""Value expressions as C, in scalars or in GNU vector types.

A vector of booleans is a vector of int32 masks. Whatever has no vector form, such as a load with a long
stride, is computed lane by lane.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tensorkiln.codegen.cpu.gathers import gather_parts, is_table_of_bytes, with_lookups_inside
from tensorkiln.codegen.cpu.positions import as_arithmetic, fits_int32
from tensorkiln.codegen.cpu.shared_loads import SharedLoads
from tensorkiln.codegen.cpu.shuffles import (
    WORD_SHUFFLE_LANES,
    covering_loads,
    is_worth_shuffling,
    lane_pattern,
    paired_bytes,
    phase_among,
    shuffled,
    shuffled_bytes,
)
from tensorkiln.codegen.operations import integer_division, scalar_operation, vector_operation
from tensorkiln.codegen.scopes import Scopes
from tensorkiln.core.dtypes import BOOL, F32, F64, I32, I64, DType
from tensorkiln.core.indexing import coarse_margin, stride_along
from tensorkiln.core.symbolic import Size, Substitution, Symbol, maximum, minimum, product, symbols_of
from tensorkiln.kernel.builtins import Builtin, spelled_out
from tensorkiln.kernel.expr import (
    Case,
    Constant,
    Expr,
    Guard,
    Index,
    Load,
    Lookup,
    Opcode,
    Operation,
    equal,
    select,
    walk,
)
from tensorkiln.kernel.instructions import Dot, DotAddition, Float16Conversion, PowerScaling, RowPair, Word
from tensorkiln.kernel.maths import times_two_to_the
from tensorkiln.kernel.statements import WIDEST_VECTOR_BYTES, Buffer, Store


@dataclass(frozen=True)
class Lanes:
    """A vector loop: `variable` runs up to `count`, which is at most `width`."""

    variable: Symbol
    count: Size
    width: int
    is_count_known: bool
    """The C compiler will know it, once it has unrolled the loops around."""

    @property
    def part(self) -> str:
        """The prelude's name for a move of the lanes that count."""
        return "FIRST" if self.is_count_known else "SOME"

    def first(self, size: Size) -> Size:
        return Substitution({self.variable: 0})(size)

    def fit_padding(self, buffer: Buffer) -> bool:
        """Whether all lanes may be touched, however few count."""
        return buffer.is_padded and self.width * buffer.dtype.bytes <= WIDEST_VECTOR_BYTES


def literal(dtype: DType, value: float) -> str:
    if dtype.is_narrow:
        return literal(dtype.storage, np.array(value, dtype.numpy).view(dtype.storage.numpy).item())
    if not dtype.is_float:
        digits = "INT64_MIN" if value == -(2**63) else f"{int(value)}{'u' * (not dtype.is_signed)}"
        return f"({dtype.c_name})({digits})"
    if math.isfinite(value):
        digits = str(dtype.numpy.type(abs(value))) + "f" * (dtype == F32)
    else:
        digits = f"({dtype.c_name}){'TK_NAN' if math.isnan(value) else 'TK_INFINITY'}"
    return f"(-{digits})" if math.copysign(1, value) < 0 else digits


def clamped(position: str, last: str) -> str:
    return f"tk_min(tk_max({position}, 0), {last})"


class ValuePrinter:
    """Prints stores, naming each distinct subexpression once."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._lanes: Lanes | None = None
        self.shared_loads = SharedLoads(scopes)
        self._known: ChainMap[Expr, str] = ChainMap()
        self._stored: Sequence[Expr] = ()
        """The values of the stores that are being printed."""
        self.transposed: dict[Load, str] = {}
        """The vectors that the loop around has loaded already."""
        self.private: set[Buffer] = set()
        """The buffers that no other thread sees."""
        self.unrolled: set[Symbol] = set()
        """The variables that the C compiler will know, once it has unrolled their loops."""

    def forget(self) -> None:
        """Called wherever the names printed so far go out of scope or out of date."""
        self._known = ChainMap()

    def buffer(self, buffer: Buffer) -> str:
        return self._scopes.name(buffer, buffer.name)

    def _use(self, lanes: Lanes | None) -> None:
        if lanes != self._lanes:
            self._lanes = lanes
            self.forget()

    def scalar(self, value: Expr) -> str:
        self._use(None)
        return self._value(value)

    def store(self, store: Store, lanes: Lanes | None) -> None:
        self._use(lanes)
        planes, self._stored = store.by_plane(), [store.value]
        for later in planes[1:]:
            self._value(later.value)  # It may read what an earlier plane overwrites.
        for plane in planes:
            if lanes is None:
                self._scopes.line(f"{self._element(plane.buffer, plane.offset)} = {self._value(plane.value)};")
            else:
                self._store_vector(plane, lanes)
        if store.spares_loads:
            return
        if any(isinstance(node, Load) and node.buffer is store.buffer for node in walk(*self._known)):
            self.forget()

    def store_interleaved(self, stores: Sequence[Store], lanes: Lanes) -> None:
        """Strided stores to neighbouring elements, which between them leave no gap."""
        self._use(lanes)
        buffer, count, self._stored = stores[0].buffer, len(stores), [store.value for store in stores]
        kind, width, values = self._memory_type(buffer.dtype), lanes.width, list(map(self._as_stored, self._stored))
        if buffer.dtype.bytes == 1 and width >= WORD_SHUFFLE_LANES:
            kind, width = f"u16x{width // 2}", width // 2
            values = [self._define(kind, words) for words in paired_bytes(values, kind)]
        for number in range(count):
            picks = [(place % count, place // count) for place in range(number * width, (number + 1) * width)]
            address = "&" + self._element(buffer, lanes.first(stores[0].offset) + number * lanes.width)
            self._scopes.line(f"TK_STORE({kind}, {address}, {shuffled(values, width, picks)});")
        self.forget()

    def _as_stored(self, value: Expr) -> str:
        kind, vector = self._memory_type(value.dtype), self._vector(value)
        return self._define(kind, f"__builtin_convertvector({vector} & 1, {kind})") if value.dtype == BOOL else vector

    def _store_vector(self, store: Store, lanes: Lanes) -> None:
        kind, value = self._memory_type(store.buffer.dtype), self._as_stored(store.value)
        if stride_along(store.offset, lanes.variable) != 1:
            with self._each_lane() as lane:
                self._scopes.line(f"{self._element(store.buffer, store.offset)} = {value}[{lane}];")
            return
        address = "&" + self._element(store.buffer, lanes.first(store.offset))
        if lanes.count == lanes.width or store.may_overrun:
            self._scopes.line(f"TK_STORE({kind}, {address}, {value});")
        else:
            is_blended = store.buffer in self.private and lanes.fit_padding(store.buffer)
            how = "BLEND_FIRST" if is_blended else f"STORE_{lanes.part}"
            self._scopes.line(f"TK_{how}({kind}, {address}, {value}, {self._scopes.size(lanes.count)});")

    def _element(self, buffer: Buffer, offset: Size) -> str:
        return f"{self.buffer(buffer)}[{self._scopes.size(offset)}]"

    def _varies(self, node: Expr) -> bool:
        return self._lanes is not None and self._lanes.variable in node.symbols

    def _memory_type(self, dtype: DType) -> str:
        assert self._lanes
        return f"{'u8' if dtype == BOOL else dtype.storage}x{self._lanes.width}"

    def _vector_type(self, dtype: DType) -> str:
        return self._memory_type(I32 if dtype == BOOL else dtype)

    def _type(self, node: Expr) -> str:
        return self._vector_type(node.dtype) if self._varies(node) else node.dtype.c_name

    def _define(self, kind: str, text: str) -> str:
        name = self._scopes.fresh("v")
        self._scopes.line(f"const {kind} {name} = {text};")
        return name

    def _value(self, root: Expr) -> str:
        """A name or a literal: a vector if the expression varies between lanes, else a scalar."""
        for node in walk(root, enter=lambda node: isinstance(node, Operation) and node not in self._known):
            if node not in self._known:
                self._known[node] = self._compute(node)
        return self._known[root]

    def _vector(self, node: Expr) -> str:
        value = self._value(node)
        if self._varies(node):
            return value
        return f"TK_SPLAT({self._vector_type(node.dtype)}, {'-' * (node.dtype == BOOL)}{value})"

    def _compute(self, node: Expr) -> str:
        match node:
            case Constant():
                return literal(node.dtype, node.value)
            case Operation() if not self._varies(node):
                return self._define(self._type(node), self._scalar_operation(node))
            case Operation() if node.opcode != Opcode.DIV or node.dtype.is_float or _is_positive(node.operands[1]):
                return self._define(self._type(node), self._vector_operation(node))
            case Operation() if node.dtype.bytes <= I32.bytes:
                return self._value(_quotient_in_floats(*node.operands))
            case Operation():
                a, b = map(self._vector, node.operands)
                return self._gather(node, lambda lane: integer_division(node.dtype, f"{a}[{lane}]", f"{b}[{lane}]"))
            case Index() if not self._varies(node):
                return self._define(I64.c_name, self._scopes.size(node.size))
            case Index() if ramp := self._ramp(node, I64):
                return ramp
            case Index() if self._lanes and node not in walk(formula := as_arithmetic(node.size, self._lanes.variable)):
                return self._value(formula)
            case Dot():
                return self._dot(node)
            case DotAddition():
                return self._onto(node.total, node.instruction.addition, products=self._vector(node.products))
            case Float16Conversion():
                return self._convert_float16(node)
            case PowerScaling() if self._type(node) == "f32x16":
                return self._define("f32x16", f"TK_SCALE_BY_POWER({', '.join(map(self._vector, node.operands))})")
            case PowerScaling():
                return self._value(times_two_to_the(*node.operands))
            case Builtin():
                return self._value(spelled_out(node))
            case RowPair():
                return self._row_pair(node)
            case Word():
                return self._word(node)
            case Load() if self._lanes and node in self.transposed:
                return self._as_loaded(node, self.transposed[node])
            case Load() if not self._varies(node):
                shared = self._lanes and self.shared_loads.take(node, self.buffer(node.buffer))
                return self._define(self._type(node), shared or self._element(node.buffer, node.offset))
            case Load() if self._lanes and stride_along(node.offset, self._lanes.variable) == 1:
                return self._load_vector(node, self._lanes)
            case Load() if self._lanes and (vector := self._load_shuffled(node, self._lanes)):
                return vector
            case Guard() if (margin := self._uniform_margin(node.margin)) is not None:
                return self._choose(node, [f"if ({self._scopes.size(margin)} >= 0)", "else"])
            case Guard() if vector := self._guard_first_lanes(node):
                return vector
            case Case() if not (self._lanes and self._lanes.variable in symbols_of(node.position)):
                tests = [f"if ({self._scopes.size(node.position)} == {n})" for n in range(len(node.options) - 1)]
                return self._choose(
                    node, [*tests[:1], *(f"else {test}" for test in tests[1:]), "else" if tests else ""]
                )
            case Lookup() if not self._varies(node.value):
                return self._look_up(node)
            case Lookup() if (formula := with_lookups_inside(node)) is not node:
                return self._value(formula)
            case Lookup():
                return self._gather_by_offsets(node) or self._look_up_lanes(node)
        return self._gather(node, lambda _: self._value(node))

    def _dot(self, dot: Dot) -> str:
        """The instructions take whole registers, and a left operand that is the same in all lanes."""
        if not self._varies(dot.right) or self._varies(dot.left):
            return self._value(dot.instruction.meaning(*dot.children))
        if dot.takes_two_instructions:
            return self._value(DotAddition(dot.instruction, dot.total, dot.products))
        operands = {"left": self._vector(dot.left), "word": self._value(dot.left), "right": self._vector(dot.right)}
        return self._onto(dot.total, dot.instruction.spelling, **operands)

    def _onto(self, start: Expr, statement: str, **operands: str) -> str:
        before, total = self._vector(start), self._scopes.fresh("v")
        self._scopes.line(f"{self._vector_type(start.dtype)} {total} = {before};")
        self._scopes.line(statement.format(total=total, **operands))
        return total

    def _convert_float16(self, node: Float16Conversion) -> str:
        x, widens = self._value(node.operands[0]), node.dtype == F32
        if not (self._lanes and self._varies(node)):
            text = f"TK_BITS(_Float16, uint16_t, {x})" if widens else f"TK_BITS(uint16_t, _Float16, {x})"
            return self._define(node.dtype.c_name, text)
        kind, halves = self._type(node), f"f16x{self._lanes.width}"
        operand, result = (f"({halves}){x}", kind) if widens else (x, halves)
        return self._define(kind, f"({kind})__builtin_convertvector({operand}, {result})")

    def _row_pair(self, pair: RowPair) -> str:
        kind = f"{pair.dtype}x2"
        if (first := pair.first_load) is not None:
            return self._define(kind, f"TK_LOAD({kind}, &{self._element(first.buffer, first.offset)})")
        return self._define(kind, f"{{{', '.join(map(self._value, pair.operands))}}}")

    def _word(self, word: Word) -> str:
        count, lanes = len(word.operands), self._lanes
        if (first := word.first_load) is not None:
            if not self._varies(word):
                address = "&" + self._element(first.buffer, first.offset)
                return self._define(word.dtype.c_name, f"TK_UNALIGNED({word.dtype.c_name}, {address})")
            assert lanes
            if stride_along(first.offset, lanes.variable) == count and lanes.count == lanes.width:
                address = "&" + self._element(first.buffer, lanes.first(first.offset))
                return self._define(self._type(word), f"TK_UNALIGNED({self._type(word)}, {address})")
            if stride_along(first.offset, lanes.variable) != 1:
                return self._gather(word, lambda _: self._value(word))
        if lanes and self._varies(word) and word.dtype == I64 and count == 2:
            places = ", ".join(f"{lane}, {lanes.width + lane}" for lane in range(lanes.width))
            low, high = map(self._vector, word.operands)
            return self._define(
                self._type(word), f"({self._type(word)})__builtin_shufflevector({low}, {high}, {places})"
            )
        return self._value(word.meaning())

    def _load_vector(self, load: Load, lanes: Lanes) -> str:
        kind, address = self._memory_type(load.dtype), "&" + self._element(load.buffer, lanes.first(load.offset))
        if lanes.count == lanes.width or lanes.fit_padding(load.buffer):
            text = f"TK_LOAD({kind}, {address})"
        else:
            text = f"TK_LOAD_{lanes.part}({kind}, {address}, {self._scopes.size(lanes.count)})"
        return self._as_loaded(load, text)

    def _as_loaded(self, load: Expr, text: str) -> str:
        if load.dtype == BOOL:
            text = f"__builtin_convertvector({text} != 0, {self._vector_type(BOOL)})"
        return self._define(self._type(load), text)

    def _load_shuffled(self, load: Load, lanes: Lanes) -> str | None:
        """If the lanes lie in a fixed pattern within a few vectors."""
        pattern = lane_pattern(load.offset, lanes.variable, lanes.width)
        if not pattern or not is_worth_shuffling(pattern, lanes.width):
            return None
        first, stride = lanes.first(load.offset), stride_along(load.offset, lanes.variable)
        starts, width = covering_loads(pattern, lanes.width)
        is_own = lanes.fit_padding(load.buffer) and not load.buffer.is_constant
        places: Sequence[Size] = starts
        if lanes.count != lanes.width:
            if pattern == sorted(pattern) and all(at <= lane for lane, at in enumerate(pattern)):
                return self._load_repeated(load, lanes, pattern)
            if not (is_own and stride == pattern[1] > 1):
                return None
            starts = list(range(0, pattern[1] * width, width))
            # A load that starts at a lane which counts ends in the padding. The others are not used.
            places = [minimum(start, pattern[1] * maximum(lanes.count - 1, 0)) for start in starts]
        elif stride == pattern[1] > 1:
            phase: Size | None = first % stride
            if not ((is_own or load.buffer.size % stride == 0) and isinstance(phase, int)):
                phase = phase_among(load, pattern[1], self._stored)
            if isinstance(phase, int):  # The other phases share these.
                places = starts = [start - phase for start in range(0, pattern[1] * width, width)]
        kind = f"{self._memory_type(load.dtype).partition('x')[0]}x{width}"
        vectors = [f"TK_LOAD({kind}, &{self._element(load.buffer, first + place)})" for place in places]
        picks = [next((n, at - start) for n, start in enumerate(starts) if at < start + width) for at in pattern]
        if load.dtype.bytes == 1 and width == lanes.width >= WORD_SHUFFLE_LANES:
            return self._as_loaded(load, shuffled_bytes(vectors, kind, picks))
        return self._as_loaded(load, shuffled(vectors, width, picks))

    def _load_repeated(self, load: Load, lanes: Lanes, pattern: Sequence[int]) -> str:
        """Part of a vector in which neighbouring lanes share elements, from one short load of those."""
        kind, first = self._memory_type(load.dtype), lanes.first(load.offset)
        last = Substitution({lanes.variable: maximum(lanes.count - 1, 0)})(load.offset)
        count = self._scopes.size(minimum(last - first + 1, lanes.count))
        vector = self._define(kind, f"TK_LOAD_{lanes.part}({kind}, &{self._element(load.buffer, first)}, {count})")
        return self._as_loaded(load, shuffled([vector], lanes.width, [(0, at) for at in pattern]))

    def _ramp(self, node: Index, dtype: DType) -> str | None:
        """A position as a vector, if its lanes keep fixed distances."""
        assert self._lanes
        if not (pattern := lane_pattern(node.size, self._lanes.variable, self._lanes.width)):
            return None
        kind, first = self._vector_type(dtype), self._scopes.size(self._lanes.first(node.size))
        return self._define(kind, f"({kind}){{{', '.join(map(str, pattern))}}} + TK_SPLAT({kind}, {first})")

    def _uniform_margin(self, margin: Size) -> Size | None:
        """A margin of the same sign that is equal in all lanes, if there is one."""
        return coarse_margin(margin, self._lanes.variable, self._lanes.width) if self._lanes else margin

    @contextmanager
    def _branch(self, *head: str) -> Iterator[None]:
        self._known = self._known.new_child()
        with self._scopes.block(*head):
            yield
        self._known = self._known.parents

    def _choose(self, node: Expr, heads: list[str]) -> str:
        result = self._scopes.fresh("v")
        self._scopes.line(f"{self._type(node)} {result};")
        for head, side in zip(heads, node.children, strict=True):
            with self._branch(head):
                self._scopes.line(f"{result} = {(self._vector if self._varies(node) else self._value)(side)};")
        return result

    def _guard_first_lanes(self, guard: Guard) -> str | None:
        """Padding that starts inside the vector. What is before it is computed as a short vector is."""
        lanes, known = self._lanes, self._known
        assert lanes
        if stride_along(guard.margin, lanes.variable) != -1 or self._varies(guard.outside) or guard.dtype == BOOL:
            return None
        count = minimum(maximum(lanes.first(guard.margin) + 1, 0), lanes.count)
        kind, result, first = self._type(guard), self._scopes.fresh("v"), self._scopes.size(count)
        self._scopes.line(f"{kind} {result} = {self._vector(guard.outside)};")
        self._lanes = Lanes(lanes.variable, count, lanes.width, symbols_of(count) <= self.unrolled)
        self._known = ChainMap()
        with self._scopes.block(f"if ({first} > 0)"):
            self._scopes.line(f"{result} = TK_FIRST_OF({kind}, {self._vector(guard.inside)}, {result}, {first});")
        self._lanes, self._known = lanes, known
        return result

    def _look_up(self, node: Lookup) -> str:
        value, result, position = self._value(node.value), self._scopes.fresh("v"), self._scopes.fresh("position")
        self._scopes.line(f"{self._type(node)} {result} = {{0}};")
        last = self._scopes.size(node.position.high)
        with self._branch(f"if ({last} >= 0)"):
            self._scopes.line(f"const int64_t {position} = {clamped(value, last)};")
            self._scopes.bind(node.position, position)
            self._scopes.line(f"{result} = {self._value(node.body)};")
        return result

    def _gather_by_offsets(self, node: Lookup) -> str | None:
        """The lanes' offsets from one address as a vector, and then a load for each."""
        lanes = self._lanes
        assert lanes
        if lanes.count != lanes.width or not (parts := gather_parts(node, lanes.variable)):
            return None
        load, offsets = parts
        address = "&" + self._element(load.buffer, load.offset)
        if (has_elements := product(minimum(at.high + 1, 1) for at in node.chain[0])) != 1:
            # With a branch, gathers at the same offsets could not share the moves of those out of their lanes.
            address = f"({self._scopes.size(has_elements)} ? {address} : (const {load.dtype.c_name} *)tk_zeros)"
            offsets &= Index(-has_elements).cast(offsets.dtype)
        how = "LOOK_UP" if is_table_of_bytes(load, offsets) and lanes.width == 16 else "GATHER"
        return self._as_loaded(node, f"TK_{how}({self._memory_type(load.dtype)}, {address}, {self._vector(offsets)})")

    def _look_up_lanes(self, node: Lookup) -> str:
        """The positions are computed as vectors, and only the loads go lane by lane."""
        positions, _ = node.chain
        outermost = (value for value in positions.values() if positions.keys().isdisjoint(value.symbols))
        vectors = {value: self._value(value) for value in outermost if self._varies(value)}

        def element(lane: str) -> str:
            self._known.update({value: f"{vector}[{lane}]" for value, vector in vectors.items()})
            return self._value(node)

        return self._gather(node, element)

    @contextmanager
    def _each_lane(self) -> Iterator[str]:
        """A scalar loop in place of the vector."""
        lanes, known = self._lanes, self._known
        assert lanes
        lane, count = self._scopes.fresh("lane"), self._scopes.size(lanes.count)
        self._lanes, self._known = None, ChainMap()
        unroll = [f"#pragma GCC unroll {lanes.width}"] * isinstance(lanes.count, int)
        with self._scopes.block(*unroll, f"for (int64_t {lane} = 0; {lane} < {count}; {lane}++)"):
            self._scopes.bind(lanes.variable, lane)
            yield lane
        self._lanes, self._known = lanes, known

    def _gather(self, node: Expr, element: Callable[[str], str]) -> str:
        result = self._scopes.fresh("v")
        self._scopes.line(f"{self._type(node)} {result} = {{0}};")
        with self._each_lane() as lane:
            self._scopes.line(f"{result}[{lane}] = {'-' * (node.dtype == BOOL)}{element(lane)};")
        return result

    def _scalar_operation(self, node: Operation) -> str:
        return scalar_operation(node, *map(self._value, node.operands))

    def _vector_operation(self, node: Operation) -> str:
        at, operands = node.operands[0], list(map(self._vector, node.operands))
        if node.opcode == Opcode.CAST and isinstance(at, Index) and fits_int32(at.size):
            operands = [self._ramp(at, I32) or operands[0]]  # Below AVX-512, no instruction converts a vector of int64.
        return vector_operation(node, self._vector_type, *operands)


def _is_positive(divisor: Expr) -> bool:
    return isinstance(divisor, Constant) and divisor.value > 0


def _quotient_in_floats(a: Expr, b: Expr) -> Expr:
    """No vector unit divides integers, but float64 is exact enough for 32 bits. Dividing by -1 could overflow."""
    is_special = equal(b, 0) | equal(b, -1) if a.dtype.is_signed else equal(b, 0)
    quotient = (a.cast(F64) / select(is_special, 1, b).cast(F64)).cast(a.dtype)
    return select(is_special, a * b, quotient)
