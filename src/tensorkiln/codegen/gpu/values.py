"""Value expressions for a GPU. Arithmetic is by the lane, and only memory is touched a vector at a time."""

from __future__ import annotations

import struct

from tensorkiln.codegen.scopes import Scopes
from tensorkiln.codegen.values import ValuePrinter
from tensorkiln.core.dtypes import F32, F64, DType
from tensorkiln.core.indexing import coarse_margin, is_aligned_run
from tensorkiln.core.symbolic import Substitution, Symbol
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import Constant, Expr, Guard, Load, Opcode, Operation, substitute, walk
from tensorkiln.kernel.instructions import Word
from tensorkiln.kernel.single_maths import in_single_precision
from tensorkiln.kernel.statements import Buffer, Store

_RAW_TYPES = {2: "uint16_t", 4: "uint32_t", 8: "uint2", 16: "uint4"}
"""By their bytes."""


class DeviceValuePrinter(ValuePrinter):
    """Leaves it to the prelude how to divide, and whether float64 is native or emulated. See prelude_ieee.h."""

    def __init__(self, scopes: Scopes) -> None:
        super().__init__(scopes)
        self.spaces: dict[Buffer, str] = {}
        """The qualifier of each buffer that is in memory. The others are registers."""

    def address(self, place: Load) -> str:
        return f"&{self._element(place.buffer, place.offset)}"

    def store_lanes(self, store: Store, lane: Symbol, width: int) -> None:
        self.forget()
        evaluated = [(plane, self._lanes_of(plane.value, lane, width)) for plane in store.by_plane()]
        for plane, elements in evaluated:
            self._write_lanes(plane, elements, lane)
        self.forget()

    def _write_lanes(self, store: Store, elements: list[str], lane: Symbol) -> None:
        place, width = Load(store.buffer.dtype, store.buffer, store.offset), len(elements)
        together = self._moved_together(place, lane, width)
        for first in range(0, width, together):
            at, some = Substitution({lane: first})(store.offset), elements[first : first + together]
            if together == 1:
                self._scopes.line(f"{self._element(store.buffer, at)} = {some[0]};")
                continue
            vector = self._declare_vector(place.dtype, together)
            self._scopes.line(" ".join(f"{vector}.at[{n}] = {element};" for n, element in enumerate(some)))
            self._scopes.line(f"{self._raw(Load(place.dtype, place.buffer, at), together)} = {vector}.raw;")

    def _lanes_of(self, value: Expr, lane: Symbol, width: int) -> list[str]:
        """A name or a literal for each lane."""
        for node in walk(value, enter=lambda node: isinstance(node, Operation | Builtin)):
            if isinstance(node, Load | Guard) and lane in node.symbols:
                names = (self._load_lanes if isinstance(node, Load) else self._choose_lanes)(node, lane, width)
                for number, name in enumerate(names):
                    self._known[substitute(node, {lane: number})] = name
        return [self.scalar(substitute(value, {lane: number})) for number in range(width)]

    def _load_lanes(self, load: Expr, lane: Symbol, width: int) -> list[str]:
        """Nothing if they are to be loaded one by one."""
        assert isinstance(load, Load)
        together, names = self._moved_together(load, lane, width), []
        for first in range(0, width, together) if together > 1 else ():
            vector, at = self._declare_vector(load.dtype, together), Substitution({lane: first})(load.offset)
            self._scopes.line(f"{vector}.raw = {self._raw(Load(load.dtype, load.buffer, at), together)};")
            names += [f"{vector}.at[{n}]" for n in range(together)]
        return names

    def _choose_lanes(self, choice: Expr, lane: Symbol, width: int) -> list[str]:
        """Nothing unless all lanes take the same side."""
        assert isinstance(choice, Guard)
        if (margin := coarse_margin(choice.margin, lane, width)) is None:
            return []
        result = self._scopes.fresh("v")
        self._scopes.line(f"{choice.dtype.c_name} {result}[{width}];")
        for head, side in zip((f"if ({self._scopes.size(margin)} >= 0)", "else"), choice.children, strict=True):
            with self._branch(head):
                elements = self._lanes_of(side, lane, width)
                self._scopes.line(" ".join(f"{result}[{n}] = {element};" for n, element in enumerate(elements)))
        return [f"{result}[{n}]" for n in range(width)]

    def _moved_together(self, place: Load, lane: Symbol, width: int) -> int:
        together = min(width, WIDEST_ACCESS_BYTES // place.dtype.bytes)
        return together if place.buffer in self.spaces and is_aligned_run(place.offset, lane, together) else 1

    def _declare_vector(self, dtype: DType, lanes: int) -> str:
        name = self._scopes.fresh("v")
        self._scopes.line(f"TK_VECTOR({dtype.c_name}, {lanes}, {_RAW_TYPES[lanes * dtype.bytes]}) {name};")
        return name

    def _raw(self, first: Load, lanes: int) -> str:
        return f"*({self.spaces[first.buffer]} {_RAW_TYPES[lanes * first.dtype.bytes]} *){self.address(first)}"

    def _value(self, root: Expr) -> str:
        return super()._value(root if root in self._known else in_single_precision(root))

    def _compute(self, node: Expr) -> str:
        if isinstance(node, Builtin):
            operands = ", ".join(map(self._value, node.operands))
            return self._define(node.dtype.c_name, f"TK_{node.name.upper()}({operands})")
        if isinstance(node, Word):
            return self._value(node.meaning())
        native = super()._compute(node)
        if isinstance(node, Constant) and node.dtype == F64:
            return self._define(F64.c_name, f"TK_F64({native}, bits(0x{struct.pack('>d', node.value).hex()}ul))")
        return native

    def _scalar_operation(self, node: Operation) -> str:
        operands = ", ".join(map(self._value, node.operands))
        if (node.opcode, node.dtype) == (Opcode.DIV, F32):
            return f"TK_DIVIDE({operands})"
        if F64 not in (node.dtype, node.operands[0].dtype) or node.opcode in (Opcode.SELECT, Opcode.BITCAST):
            return super()._scalar_operation(node)
        call = f"{_emulation_of(node)}({operands})"
        is_macro_for_float32 = node.opcode in (Opcode.FMA, Opcode.SQRT)
        return f"TK_F64({call if is_macro_for_float32 else super()._scalar_operation(node)}, {call})"


def _emulation_of(node: Operation) -> str:
    source = node.operands[0].dtype
    if node.opcode != Opcode.CAST:
        return node.opcode.name.lower()
    if source == F64:
        return "to_float" if node.dtype.is_float else "to_integer"
    return "from_float" if source.is_float else "from_signed" if source.is_signed else "from_unsigned"
