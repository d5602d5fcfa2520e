"""Value expressions for a GPU. Arithmetic is by the lane, and only memory is touched a vector at a time."""

from __future__ import annotations

from tensorkiln.codegen.gpu.arithmetic import DeviceArithmeticPrinter
from tensorkiln.codegen.scopes import Scopes
from tensorkiln.core.dtypes import DType
from tensorkiln.core.indexing import coarse_margin, is_aligned_run
from tensorkiln.core.symbolic import Substitution, Symbol
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import Expr, Guard, Load, Operation, substitute, walk
from tensorkiln.kernel.instructions import Word
from tensorkiln.kernel.statements import Buffer, Store

_RAW_TYPES = {2: "uint16_t", 4: "uint32_t", 8: "uint2", 16: "uint4"}
"""By their bytes."""


class DeviceValuePrinter(DeviceArithmeticPrinter):
    def __init__(self, scopes: Scopes) -> None:
        super().__init__(scopes)
        self.spaces: dict[Buffer, str] = {}
        """The qualifier of each buffer that is in memory. The others are registers."""

    def address(self, place: Load) -> str:
        return f"&{self._element(place.buffer, place.offset)}"

    def store_lanes(self, store: Store, lane: Symbol, width: int) -> None:
        self.forget()
        elements, place = self._lanes_of(store.value, lane, width), Load(store.buffer.dtype, store.buffer, store.offset)
        together = self._moved_together(place, lane, width)
        for first in range(0, width, together):
            at, some = Substitution({lane: first})(store.offset), elements[first : first + together]
            if together == 1:
                self._scopes.line(f"{self._element(store.buffer, at)} = {some[0]};")
                continue
            vector = self._declare_vector(place.dtype, together)
            self._scopes.line(" ".join(f"{vector}.at[{n}] = {element};" for n, element in enumerate(some)))
            self._scopes.line(f"{self._raw(Load(place.dtype, place.buffer, at), together)} = {vector}.raw;")
        self.forget()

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

    def _compute(self, node: Expr) -> str:
        if isinstance(node, Builtin):
            operands = ", ".join(map(self._value, node.operands))
            return self._define(node.dtype.c_name, f"TK_{node.name.upper()}({operands})")
        return self._value(node.meaning()) if isinstance(node, Word) else super()._compute(node)
