"""Lowered functions as GPU kernels, in a spelling that a prelude turns into OpenCL C or CUDA."""

from __future__ import annotations

import hashlib

from tensorkiln.codegen.functions import CFunction, FunctionPrinter
from tensorkiln.codegen.gpu.values import DeviceValuePrinter
from tensorkiln.codegen.scopes import NarrowScopes
from tensorkiln.kernel.statements import Allocate, Barrier, For, Function, Intrinsic, LoopKind, Statement, Store


def device_function(function: Function, family: str) -> CFunction:
    """Each buffer comes as a base and an offset, because OpenCL cannot pass a pointer into an allocation."""
    parameters = [
        f"{'TK_WEIGHTS' if buffer.is_constant else 'TK_GLOBAL char *'} base{n}, uint64_t offset{n}"
        for n, buffer in enumerate(function.buffers)
    ]
    parameters += [f"int32_t size{n}" for n in range(len(function.sizes))]
    body = "".join(f"  {line}\n" for line in _DevicePrinter(function).function(function))
    text = f"({', '.join(parameters)}) {{\n{body}}}\n"
    symbol = f"tk_{family}_{hashlib.sha256(f'{function.threads}{text}'.encode()).hexdigest()[:12]}"
    return CFunction(symbol, f"TK_KERNEL({function.threads}) {symbol}{text}")


class _DevicePrinter(FunctionPrinter):
    UNROLL = "#pragma unroll"
    HAS_SHUFFLES = False
    _values: DeviceValuePrinter

    def __init__(self, function: Function) -> None:
        super().__init__(NarrowScopes())
        self._threads, self._values = function.threads, DeviceValuePrinter(self._scopes)

    def _start(self, function: Function) -> None:
        line = self._scopes.line
        for number, buffer in enumerate(function.buffers):
            kind = f"TK_GLOBAL {'const ' * (buffer is not function.buffers[-1])}{buffer.dtype.c_name} *"
            line(f"{kind}const {self._values.buffer(buffer)} = ({kind})(base{number} + offset{number});")
            self._values.spaces[buffer] = "TK_GLOBAL"
        if function.scratch_bytes:
            line(f"TK_SCRATCH({function.scratch_bytes});")
        for number, size in enumerate(function.sizes):
            self._scopes.bind(size, f"size{number}")
        line("const int32_t task = TK_BLOCK;")

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Barrier():
                self._scopes.line("TK_BARRIER;")
                self._values.forget()
            case Intrinsic():
                self._intrinsic(statement)
            case For(kind=LoopKind.THREAD):
                self._thread_loop(statement)
            case For(kind=LoopKind.VECTOR, body=(Store() as store,)) if statement.extent == statement.width:
                self._values.store_lanes(store, statement.variable, statement.width)
            case For(kind=LoopKind.VECTOR):
                self._loop(
                    For(statement.variable, statement.extent, LoopKind.UNROLLED, statement.width, statement.body)
                )
            case _:
                super()._statement(statement)

    def _allocate(self, allocation: Allocate) -> None:
        buffer, offset = allocation.buffer, allocation.scratch_offset
        name, element = self._values.buffer(buffer), buffer.dtype.c_name
        if offset is None:
            self._scopes.line(f"{element} {name}[{buffer.size or 1}];")
        else:
            self._scopes.line(f"TK_LOCAL {element} *const {name} = (TK_LOCAL {element} *)(scratch + {offset});")
            self._values.spaces[buffer] = "TK_LOCAL"

    def _intrinsic(self, call: Intrinsic) -> None:
        arguments = [*map(str, call.numbers), *map(self._values.address, call.places)]
        arguments += map(self._scopes.size, call.sizes)
        if call.margins is not None:
            arguments.append(" && ".join(f"{self._scopes.size(margin)} >= 0" for margin in call.margins) or "1")
        self._scopes.line(f"TK_{call.name.upper()}" + (f"({', '.join(arguments)});" if arguments else ";"))
        self._values.forget()

    def _thread_loop(self, loop: For) -> None:
        name, kind = self._scopes.fresh(loop.variable.name), self._scopes.type_of(loop.extent)
        extent = self._scopes.size(loop.extent)
        stepping = f"for ({kind} {name} = TK_THREAD; {name} < {extent}; {name} += {self._threads})"
        with self._scopes.block("" if loop.extent == self._threads else stepping):
            if loop.extent == self._threads:
                self._scopes.line(f"const {kind} {name} = TK_THREAD;")
            self._scopes.bind(loop.variable, name)
            self._block(loop.body)
