"""Printers for the CPUs that have no vectors, or whose registers have 32 bits."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.codegen.functions import FunctionPrinter
from tensorkiln.codegen.scopes import NarrowScopes, Scopes
from tensorkiln.codegen.values import ValuePrinter
from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Symbol
from tensorkiln.core.target import Target
from tensorkiln.kernel.expr import Expr, Opcode, Operation
from tensorkiln.kernel.instructions import Dot, Word, WordRun
from tensorkiln.kernel.statements import Allocate, For, LoopKind, Prefetch, StartPrefetch, Statement

_WRAPPING = {Opcode.ADD: "+", Opcode.SUB: "-", Opcode.MUL: "*", Opcode.SHL: "<<"}


def printer_for(target: Target) -> FunctionPrinter:
    if target.is_scalar:
        return _ScalarPrinter(NarrowScopes() if target.is_bare_metal else Scopes(), target.has_fma)
    return _NarrowPrinter(NarrowScopes()) if target.architecture == "armv7" else FunctionPrinter(Scopes())


class _NarrowPrinter(FunctionPrinter):
    def _bind_task(self, task: Symbol) -> None:
        self._let(task, "task", "task")


class _ScalarPrinter(_NarrowPrinter):
    """Prints strict C11, but for the spellings of the target's own instructions. scalar.h is its prelude."""

    HAS_SHUFFLES = False

    def __init__(self, scopes: Scopes, has_fma: bool) -> None:
        super().__init__(scopes)
        self._values = _ScalarValuePrinter(scopes, has_fma)

    def _bind_task(self, task: Symbol) -> None:
        super()._bind_task(task)
        self._scopes.line(f"(void)sizes, (void){self._scopes.size(task)}, (void)scratch;")

    def _statement(self, statement: Statement) -> None:
        match statement:
            case For(kind=LoopKind.VECTOR | LoopKind.BY_LANE | LoopKind.TRANSPOSED):
                # A user's schedule may ask for vectors anywhere.
                self._loop(replace(statement, kind=LoopKind.SERIAL))
            case StartPrefetch() | Prefetch():
                pass
            case _:
                super()._statement(statement)

    def _allocate(self, allocation: Allocate) -> None:
        buffer = allocation.buffer
        if allocation.scratch_offset is None:
            self._scopes.line(f"{buffer.dtype.c_name} {self._values.buffer(buffer)}[{buffer.size or 1}];")
        else:
            super()._allocate(allocation)


class _ScalarValuePrinter(ValuePrinter):
    def __init__(self, scopes: Scopes, has_fma: bool) -> None:
        super().__init__(scopes)
        self._has_fma = has_fma

    def _compute(self, node: Expr) -> str:
        match node:
            case Dot() if node.instruction.spelling:
                total, left, right = map(self._value, node.children)
                result = self._scopes.fresh("v")
                self._scopes.line(f"{node.dtype.c_name} {result} = {total};")
                self._scopes.line(node.instruction.spelling.format(total=result, word=left, right=right))
                return result
            case Word() if (first := node.first_load) is not None:
                kind = "tk_words" if isinstance(node, WordRun) else node.dtype.c_name
                result = self._scopes.fresh("v")
                self._scopes.line(f"{kind} {result};")
                self._scopes.line(f"TK_LOAD({result}, &{self._element(first.buffer, first.offset)});")
                return result
            case WordRun():
                return self._define("tk_words", f"{{{', '.join(map(self._value, node.operands))}}}")
        return super()._compute(node)

    def _scalar_operation(self, node: Operation) -> str:
        a, b, c = (*map(self._value, node.operands), "", "")[:3]
        # Unsigned, so that overflow wraps with no flag to say so.
        unsigned = "uint64_t" if node.dtype.bits > 32 else "uint32_t"
        match node.opcode:
            case opcode if opcode in _WRAPPING and node.dtype.is_integer:
                return f"({node.dtype.c_name})(({unsigned}){a} {_WRAPPING[opcode]} ({unsigned}){b})"
            case Opcode.NEG if node.dtype.is_integer:
                return f"({node.dtype.c_name})(0 - ({unsigned}){a})"
            case Opcode.FMA:  # Few of these processors have one for float64.
                return f"__builtin_fmaf({a}, {b}, {c})" if self._has_fma and node.dtype == F32 else f"{a} * {b} + {c}"
            case Opcode.SQRT:
                return f"TK_SQRT_{node.dtype.name}({a})"
        return super()._scalar_operation(node)
