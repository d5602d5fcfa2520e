"""Lowered functions as GPU kernels, in a spelling that a prelude turns into OpenCL C or CUDA."""

from __future__ import annotations

import hashlib
import math

from tensorkiln.codegen.kernels import CFunction, FunctionPrinter
from tensorkiln.codegen.scopes import Scopes
from tensorkiln.core.dtypes import F32
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Atom, Size, Substitution, Symbol, format_terms, symbols_of, terms_of
from tensorkiln.kernel.expr import Expr, Guard, Load, Operation, substitute, walk
from tensorkiln.kernel.statements import Allocate, Barrier, Buffer, For, Function, LoopKind, Statement, Store

_LANES = "xyzw"


def device_function(function: Function, family: str) -> CFunction:
    """Each buffer comes as a base and an offset, because OpenCL cannot pass a pointer into an allocation."""
    parameters = [f"TK_GLOBAL char *base{n}, uint64_t offset{n}" for n in range(len(function.buffers))]
    parameters += [f"int32_t size{n}" for n in range(len(function.sizes))]
    body = "".join(f"  {line}\n" for line in _DevicePrinter(function).function(function))
    text = f"({', '.join(parameters)}) {{\n{body}}}\n"
    symbol = f"tk_{family}_{hashlib.sha256(f'{function.threads}{text}'.encode()).hexdigest()[:12]}"
    return CFunction(symbol, f"TK_KERNEL({function.threads}) {symbol}{text}")


class _NarrowScopes(Scopes):
    """A GPU takes several instructions for each on 64 bits, so an index has 32 wherever its bounds allow."""

    def type_of(self, size: Size) -> str:
        terms = terms_of(size).items()
        reach = sum(abs(factor) * math.prod(max(-a.lowest, a.highest, 1) for a in atoms) for atoms, factor in terms)
        return "int32_t" if reach < 2**31 - 1024 else "int64_t"  # A thread loop steps a little past its end.

    def size(self, size: Size) -> str:
        if self.type_of(size) == "int32_t" or isinstance(size, Atom):
            return super().size(size)
        return format_terms(size, lambda atom: f"(int64_t){self._atom(atom)}")


class _DevicePrinter(FunctionPrinter):
    UNROLL = "#pragma unroll"

    def __init__(self, function: Function) -> None:
        super().__init__(_NarrowScopes())
        self._threads = function.threads
        self._spaces = dict.fromkeys(function.buffers, "TK_GLOBAL") | dict.fromkeys(function.shared, "TK_LOCAL")

    def _start(self, function: Function) -> None:
        line = self._scopes.line
        for number, buffer in enumerate(function.buffers):
            kind = f"TK_GLOBAL {'const ' * (buffer is not function.buffers[-1])}{buffer.dtype.c_name} *"
            line(f"{kind}const {self._values.buffer(buffer)} = ({kind})(base{number} + offset{number});")
        for buffer in function.shared:
            line(f"TK_SHARED({buffer.dtype.c_name}, {self._values.buffer(buffer)}, {buffer.size or 1});")
        for number, size in enumerate(function.sizes):
            self._scopes.bind(size, f"size{number}")
        line("const int32_t task = TK_BLOCK;")

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Barrier():
                self._scopes.line("TK_BARRIER;")
            case Allocate(buffer):
                self._scopes.line(f"{buffer.dtype.c_name} {self._values.buffer(buffer)}[{buffer.size or 1}];")
            case For(kind=LoopKind.THREAD):
                self._thread_loop(statement)
            case For(kind=LoopKind.VECTOR, body=(Store() as store,)) if statement.extent == len(_LANES):
                self._vector_store(store, store.value, statement.variable)
            case For(kind=LoopKind.VECTOR):
                self._loop(
                    For(statement.variable, statement.extent, LoopKind.UNROLLED, statement.width, statement.body)
                )
            case _:
                super()._statement(statement)

    def _thread_loop(self, loop: For) -> None:
        name, kind = self._scopes.fresh(loop.variable.name), self._scopes.type_of(loop.extent)
        extent = self._scopes.size(loop.extent)
        stepping = f"for ({kind} {name} = TK_THREAD; {name} < {extent}; {name} += {self._threads})"
        with self._scopes.block("" if loop.extent == self._threads else stepping):
            if loop.extent == self._threads:
                self._scopes.line(f"const {kind} {name} = TK_THREAD;")
            self._scopes.bind(loop.variable, name)
            self._block(loop.body)

    def _vector_store(self, store: Store, value: Expr, lane: Symbol) -> None:
        """Arithmetic is by the lane. Only memory is touched a vector at a time, where that is aligned."""
        scopes, values = self._scopes, self._values
        if isinstance(value, Guard) and lane not in symbols_of(margin := value.margin // len(_LANES)):
            for head, side in ((f"if ({scopes.size(margin)} >= 0)", value.inside), ("else", value.outside)):
                with scopes.block(head):
                    self._vector_store(store, side, lane)
            return
        values.forget()
        for load in walk(value, enter=lambda node: isinstance(node, Operation)):
            if isinstance(load, Load) and (address := self._vector_address(load.buffer, load.offset, lane)):
                scopes.line(f"const float4 {(vector := scopes.fresh('v'))} = {address};")
                for number, component in enumerate(_LANES):
                    values.remember(substitute(load, {lane: number}), f"{vector}.{component}")
        lanes = [self._lane(value, lane, number) for number in range(len(_LANES))]
        if address := self._vector_address(store.buffer, store.offset, lane):
            scopes.line(f"{address} = TK_FLOAT4({', '.join(lanes)});")
        for number, element in enumerate(() if address else lanes):
            offset = scopes.size(Substitution({lane: number})(store.offset))
            scopes.line(f"{values.buffer(store.buffer)}[{offset}] = {element};")
        values.forget()

    def _lane(self, value: Expr, lane: Symbol, number: int) -> str:
        return self._values.scalar(substitute(value, {lane: number}))

    def _vector_address(self, buffer: Buffer, offset: Size, lane: Symbol) -> str | None:
        is_whole = stride_along(offset, lane) == 1 and (offset - lane) % len(_LANES) == 0
        if buffer.dtype != F32 or buffer not in self._spaces or not is_whole:
            return None
        return f"*({self._spaces[buffer]} float4 *)&{self._values.buffer(buffer)}[{self._scopes.size(offset - lane)}]"
