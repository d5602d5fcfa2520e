"""Lowered functions as C."""

from __future__ import annotations

import hashlib
from collections import ChainMap
from dataclasses import dataclass

from tensorkiln.codegen.cpu.shuffles import interleaving_runs
from tensorkiln.codegen.cpu.transposing import load_transposed
from tensorkiln.codegen.scopes import Scopes
from tensorkiln.codegen.values import Lanes, ValuePrinter, clamped
from tensorkiln.core.symbolic import Symbol, symbols_of
from tensorkiln.kernel.statements import (
    WIDEST_VECTOR_BYTES,
    Allocate,
    Block,
    Buffer,
    Fetch,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Prefetch,
    StartPrefetch,
    Statement,
    Store,
    statements_in,
)

_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class CFunction:
    symbol: str
    """Made from the text, so equal functions have one name."""
    text: str


def c_function(function: Function, family: str, printer: FunctionPrinter | None = None) -> CFunction:
    body = "".join(f"  {line}\n" for line in (printer or FunctionPrinter(Scopes())).function(function))
    symbol = f"tk_{family}_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    head = f"void {symbol}(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch)"
    return CFunction(symbol, f"{head} {{\n{body}}}\n")


class FunctionPrinter:
    UNROLL = "#pragma GCC unroll"
    HAS_SHUFFLES = True

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._values = ValuePrinter(self._scopes)
        self._cursors: ChainMap[tuple[Buffer, int], str] = ChainMap()

    def function(self, function: Function) -> list[str]:
        self._start(function)
        self._bind_task(function.task)
        self._block(function.body)
        return self._scopes.lines

    def _bind_task(self, task: Symbol) -> None:
        self._scopes.bind(task, "task")

    def _start(self, function: Function) -> None:
        for number, buffer in enumerate(function.buffers):
            qualifier = "" if buffer is function.buffers[-1] else "const "
            self._scopes.line(
                f"{qualifier}{buffer.dtype.c_name} *const {self._values.buffer(buffer)} = buffers[{number}];"
            )
        for number, size in enumerate(function.sizes):
            self._let(size, f"sizes[{number}]", "size")

    def _let(self, variable: Symbol, text: str, hint: str) -> None:
        name = self._scopes.fresh(hint)
        self._scopes.line(f"const {self._scopes.type_of(variable)} {name} = {text};")
        self._scopes.bind(variable, name)

    def _block(self, block: Block) -> None:
        self._values.forget()
        self._cursors = self._cursors.new_child()
        self._statements(block)
        self._cursors = self._cursors.parents
        self._values.forget()

    def _statements(self, block: Block) -> None:
        for first, *others in interleaving_runs(block) if self.HAS_SHUFFLES else zip(block):
            if others:
                assert isinstance(first, For)
                stores = [each for each in statements_in((first, *others)) if isinstance(each, Store)]
                self._values.store_interleaved(stores, Lanes(first.variable, first.width, first.width, True))
            else:
                self._statement(first)

    def _statement(self, statement: Statement) -> None:
        size, line = self._scopes.size, self._scopes.line
        match statement:
            case Store():
                self._values.store(statement, None)
            case For(kind=LoopKind.VECTOR, body=(Store() as store,)):
                is_known = symbols_of(statement.extent) <= self._values.unrolled
                self._values.store(store, Lanes(statement.variable, statement.extent, statement.width, is_known))
            case For(kind=LoopKind.TRANSPOSED, body=(For(kind=LoopKind.VECTOR, body=(Store(),)),)):
                self._transposed_loop(statement)
            case For():
                with self._values.shared_loads.around(statement):
                    self._loop(statement)
            case If():
                self._branches(statement)
            case Let():
                self._let(statement.variable, size(statement.value), statement.variable.name)
            case Fetch(variable, value):
                self._let(variable, clamped(self._values.scalar(value), size(variable.high)), variable.name)
            case Allocate():
                self._allocate(statement)
            case StartPrefetch(buffer, offset, number):
                self._cursors[buffer, number] = cursor = self._scopes.fresh("ahead")
                start = size(offset * buffer.dtype.bytes)
                line(f"uintptr_t {cursor} = (uintptr_t){self._values.buffer(buffer)} + ({start});")
            case Prefetch(buffer, stride_bytes, number):
                cursor = self._cursors[buffer, number]
                for ahead in range(0, max(stride_bytes, 1), _CACHE_LINE_BYTES):
                    address = f"({cursor} + {ahead})" if ahead else cursor
                    line(f"__builtin_prefetch((const void *){address}, 0, 2);")
                line(f"{cursor} += {stride_bytes};")

    def _transposed_loop(self, loop: For) -> None:
        name = self._scopes.fresh(loop.variable.name)
        self._values.transposed = load_transposed(self._scopes, loop, name, self._values.buffer)
        self._loop(loop, name)
        self._values.transposed = {}

    def _loop(self, loop: For, name: str | None = None) -> None:
        name, extent = name or self._scopes.fresh(loop.variable.name), self._scopes.size(loop.extent)
        if is_unrolled := loop.kind.is_unrolled:
            self._values.unrolled.add(loop.variable)
        pragma, kind = [f"{self.UNROLL} {loop.width}"] * is_unrolled, self._scopes.type_of(loop.extent)
        # A constant trip count lets the C compiler unroll early, and so keep what the loop indexes in registers.
        stop = loop.width if is_unrolled else extent
        with self._scopes.block(*pragma, f"for ({kind} {name} = 0; {name} < {stop}; {name}++)"):
            if is_unrolled and loop.extent != loop.width:
                self._scopes.line(f"if ({name} >= {extent}) continue;")
            self._scopes.bind(loop.variable, name)
            self._block(loop.body)
            if loop.kind == LoopKind.SEQUENCED:  # Last, since clang hoists no division that comes after it.
                self._scopes.line("TK_KEEP_ORDER;")

    def _branches(self, branch: If) -> None:
        test = " && ".join(f"{self._scopes.size(margin)} >= 0" for margin in branch.margins)
        with self._scopes.block(f"if ({test})" if test else ""):
            self._block(branch.then)
        if branch.otherwise:
            with self._scopes.block("else"):
                self._block(branch.otherwise)

    def _allocate(self, allocation: Allocate) -> None:
        buffer = allocation.buffer
        name, element = self._values.buffer(buffer), buffer.dtype.c_name
        self._values.private.add(buffer)
        if allocation.scratch_offset is None:
            length = buffer.size + WIDEST_VECTOR_BYTES // buffer.dtype.bytes
            self._scopes.line(f"_Alignas({WIDEST_VECTOR_BYTES}) {element} {name}[{length}];")
        else:
            offset = self._scopes.size(allocation.scratch_offset)
            self._scopes.line(f"{element} *const {name} = ({element} *)((char *)scratch + {offset});")
