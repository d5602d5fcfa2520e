"""The invariants of a loop nest, which lowering and every pass after it must keep.

What cannot be decided is let through, so a finding is always a fault.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import assert_never

from tensorkiln.core.dtypes import BOOL
from tensorkiln.core.symbolic import Size, Substitution, Symbol, at_most, highest, lowest, symbols_of, typical
from tensorkiln.core.verifying import blaming, is_verifying
from tensorkiln.kernel.expr import Case, Expr, Guard, Load, Opcode, Operation, Read
from tensorkiln.kernel.statements import (
    Allocate,
    Barrier,
    Block,
    Buffer,
    Fetch,
    For,
    Function,
    If,
    Intrinsic,
    Let,
    LoopKind,
    Prefetch,
    StartPrefetch,
    Statement,
    Store,
)
from tensorkiln.kernel.tuples import Part, Tuple, parts_of


def verified(function: Function) -> Function:
    if is_verifying():
        verify(function)
    return function


def verify(function: Function) -> None:
    """Raises AssertionError, naming the symbol, loop or buffer at fault."""
    with blaming(f"in the loop nest of {function.buffers[-1].name}"):
        outside = _Scope(frozenset(function.sizes), frozenset(function.buffers))
        _Verifier(function).block(function.body, outside.looping(function.task, function.tasks))


@dataclass(frozen=True)
class _Scope:
    """What holds at one point of a nest."""

    symbols: frozenset[Symbol]
    buffers: frozenset[Buffer]
    cursors: frozenset[tuple[Buffer, int]] = frozenset()
    """Those of the prefetches, by buffer and number."""
    scratch: tuple[tuple[Buffer, range], ...] = ()
    """The bytes that each buffer in the scratch has, at the typical sizes."""
    extremes: tuple[tuple[Symbol, Size, Size], ...] = ()
    """The first and the last value of each variable, from the outermost."""
    margins: tuple[Size, ...] = ()
    """The point is reached where none of these is negative."""
    per_thread: frozenset[Symbol] = frozenset()
    """The symbols that differ between the threads of a GPU's block."""
    is_divergent: bool = False
    """Some of those threads may not get here."""

    def defining(self, variable: Symbol, sources: frozenset[Symbol]) -> _Scope:
        assert variable not in self.symbols, f"{variable} is defined again inside its own scope"
        per_thread = self.per_thread if self.per_thread.isdisjoint(sources) else self.per_thread | {variable}
        return replace(self, symbols=self.symbols | {variable}, per_thread=per_thread)

    def letting(self, variable: Symbol, value: Size) -> _Scope:
        return replace(self.defining(variable, symbols_of(value)), extremes=(*self.extremes, (variable, value, value)))

    def looping(self, variable: Symbol, extent: Size) -> _Scope:
        inside = self.defining(variable, frozenset()).when(extent - 1)
        return replace(inside, extremes=(*self.extremes, (variable, 0, extent - 1)))

    def when(self, *margins: Size) -> _Scope:
        diverges = self.is_divergent or any(symbols_of(margin) & self.per_thread for margin in margins)
        return replace(self, margins=(*self.margins, *margins), is_divergent=diverges)

    @cached_property
    def corners(self) -> list[Substitution]:
        """The first iteration of all the loops around, and the last. An address that is off by one shows there."""
        first, last = dict[Symbol, Size](), dict[Symbol, Size]()
        for variable, start, end in self.extremes:
            first[variable], last[variable] = Substitution(first)(start), Substitution(last)(end)
        return [Substitution(first), Substitution(last)]


class _Verifier:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._displaced: dict[Buffer, Buffer] = {}
        """Buffers in shared memory, each with a later one that has taken its bytes."""
        self._used_since_barrier: set[Buffer] = set()

    def block(self, block: Block, scope: _Scope) -> None:
        for statement in block:
            scope = self._statement(statement, scope)

    def _statement(self, statement: Statement, scope: _Scope) -> _Scope:
        """Returns the scope of the statements after it."""
        match statement:
            case For():
                self._loop(statement, scope)
            case If(margins, then, otherwise):
                _check_sizes(scope, *margins)
                self.block(then, inside := scope.when(*margins))
                if otherwise:  # It runs where any margin fails. Following one is enough to find faults that are sure.
                    self.block(otherwise, replace(inside, margins=(*scope.margins, *(-1 - x for x in margins[:1]))))
            case Store():
                self._store(statement, scope)
            case Let(variable, value):
                _check_sizes(scope, value)
                return scope.letting(variable, value)
            case Fetch(variable, value):
                _check_sizes(scope, variable.high)
                self._value(value, scope)
                return scope.defining(variable, value.symbols)
            case Allocate():
                return self._allocate(statement, scope)
            case StartPrefetch(buffer, offset, cursor):
                _check_sizes(scope, offset)
                self._use(buffer, scope)
                return replace(scope, cursors=scope.cursors | {(buffer, cursor)})
            case Prefetch(buffer, _, cursor):
                assert (buffer, cursor) in scope.cursors, f"{buffer.name} is prefetched, and has no cursor"
            case Barrier():
                assert self._function.threads, "a barrier is in a function for a CPU"
                assert not scope.is_divergent, "a barrier is where only some threads may reach it"
                self._used_since_barrier.clear()
            case Intrinsic(name, _, places, margins, sizes):
                assert self._function.threads, f"the intrinsic {name} is in a function for a CPU"
                _check_sizes(scope, *sizes, *margins or ())
                for place in places[1:]:
                    self._value(place, scope.when(*margins or ()))
                for place in places[:1]:
                    self._write(place, scope)
            case _:
                assert_never(statement)
        return scope

    def _store(self, store: Store, scope: _Scope) -> None:
        buffer, value, parts = store.buffer, store.value, parts_of(store.value)
        assert value.dtype == buffer.dtype, f"{buffer.name} holds {buffer.dtype}, and is given {value.dtype}"
        assert len(parts) == buffer.planes, f"{buffer.name} holds {buffer.planes} values, and is given {len(parts)}"
        for place, each in zip(buffer.places(store.offset), parts, strict=True):
            self._value(each, scope)
            self._write(place, scope)

    def _loop(self, loop: For, scope: _Scope) -> None:
        variable, kind, width = loop.variable, loop.kind, loop.width
        _check_sizes(scope, loop.extent)
        assert kind != LoopKind.PARALLEL, f"the parallel loop {variable} is inside a task"
        if kind == LoopKind.VECTOR:
            assert [*map(type, loop.body)] == [Store], f"the body of the vector loop {variable} is not one store"
            assert width.bit_count() == 1, f"the vector loop {variable} has {width} lanes, which is no power of two"
        if kind == LoopKind.VECTOR or kind.is_unrolled:
            assert lowest(loop.extent) <= width, f"the loop {variable} runs to {loop.extent}, past its width of {width}"
        inside = scope.looping(variable, loop.extent)
        if kind == LoopKind.THREAD and (threads := self._function.threads):
            assert not scope.per_thread, f"the thread loop {variable} is inside another"
            inside = replace(inside, per_thread=frozenset({variable}), is_divergent=loop.extent != threads)
        self.block(loop.body, inside)

    def _allocate(self, allocation: Allocate, scope: _Scope) -> _Scope:
        buffer, offset = allocation.buffer, allocation.scratch_offset
        assert buffer not in scope.buffers, f"{buffer.name} is allocated again inside its own scope"
        scope = replace(scope, buffers=scope.buffers | {buffer})
        if offset is None:
            assert isinstance(buffer.size, int), f"{buffer.name} is on the stack, with a size of {buffer.size}"
            return scope
        _check_sizes(scope, offset)
        own = range(typical(offset), typical(offset + buffer.size * buffer.dtype.bytes))
        room = typical(self._function.scratch_bytes)
        assert own.start >= 0 and own.stop <= room, f"{buffer.name} ends at byte {own.stop} of a scratch of {room}"
        for other, held in scope.scratch:
            if max(own.start, held.start) < min(own.stop, held.stop):
                # Only a block program reuses memory within a scope, once all threads are done with it.
                is_spent = self._function.threads and other not in self._used_since_barrier
                assert is_spent, f"{buffer.name} overlaps {other.name}, which is live"
                self._displaced[other] = buffer
        return replace(scope, scratch=(*scope.scratch, (buffer, own)))

    def _write(self, place: Load, scope: _Scope) -> None:
        assert place.buffer not in self._function.buffers[:-1], f"{place.buffer.name} is read-only, and is written"
        self._value(place, scope)

    def _value(self, root: Expr, scope: _Scope) -> None:
        _check_symbols(scope, root.symbols)
        seen: set[Expr] = set()
        pending: list[tuple[Expr, tuple[Size, ...]]] = [(root, ())]
        while pending:
            node, margins = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            assert not isinstance(node, Read), f"a read of {node.tensor.name} was not lowered to a load"
            assert not isinstance(node, Tuple | Part), "a tuple is used as one value, or one value as a tuple"
            if isinstance(node, Load):
                self._use(node.buffer, scope)
                _check_load(node, scope, margins)
            elif isinstance(node, Operation):
                _check_operand_types(node)
            pending += [(child, (*margins, *_predicate(node, n))) for n, child in enumerate(node.children)]

    def _use(self, buffer: Buffer, scope: _Scope) -> None:
        assert buffer in scope.buffers, f"the buffer {buffer.name} is out of scope"
        assert buffer not in self._displaced, f"{self._displaced[buffer].name} overlaps {buffer.name}, which is live"
        self._used_since_barrier.add(buffer)


def _check_symbols(scope: _Scope, symbols: frozenset[Symbol]) -> None:
    assert symbols <= scope.symbols, f"the symbol {min(map(str, symbols - scope.symbols))} is out of scope"


def _check_sizes(scope: _Scope, *sizes: Size) -> None:
    for size in sizes:
        _check_symbols(scope, symbols_of(size))


def _predicate(node: Expr, number: int) -> tuple[Size, ...]:
    """The margins under which a node evaluates its child of this number."""
    if isinstance(node, Guard):
        return (-1 - node.margin if number else node.margin,)
    return (node.position - number, number - node.position) if isinstance(node, Case) else ()


def _check_operand_types(node: Operation) -> None:
    types = [operand.dtype for operand in node.operands]
    is_select = node.opcode == Opcode.SELECT
    agree = len(set(types[is_select:])) == 1 and (types[0] == BOOL or not is_select)
    assert agree, f"{node.opcode.value} has operands of the types {', '.join(map(str, types))}"


def _check_load(load: Load, scope: _Scope, margins: tuple[Size, ...]) -> None:
    name, size = load.buffer.name, load.buffer.size
    assert load.dtype == load.buffer.dtype, f"{name} holds {load.buffer.dtype}, and is read as {load.dtype}"
    if not isinstance(size, int) or (lowest(load.offset) >= 0 and highest(load.offset) < size):
        return
    for corner in scope.corners:
        if isinstance(offset := corner(load.offset), int) and not 0 <= offset < size:
            is_skipped = any(not at_most(0, corner(margin)) for margin in (*scope.margins, *margins))
            assert is_skipped, f"{name}[{load.offset}] reaches element {offset}, and {name} has {size}"
