"""In a loop that runs by lane: the vectors that its first iteration loads, and whose lanes the others take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.codegen.scopes import Scopes
from tensorkiln.core.dtypes import F32, U16
from tensorkiln.core.indexing import flatten, stride_along
from tensorkiln.core.symbolic import Size, Symbol, highest, product
from tensorkiln.kernel.expr import Load
from tensorkiln.kernel.statements import For, LoopKind

_MOST_VECTORS = 32
_SCALARS = {4: (F32, "f32x4"), 8: (U16, "f16x8")}
"""By how many share a register: their type, and that of the vector as the multiply-add takes it."""


class SharedLoads:
    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._loops: list[For] = []
        """The loop that runs by lane, and those entered inside it."""
        self._array = ""
        self._first_places: dict[Load, int] = {}
        self._used = 0

    @contextmanager
    def around(self, loop: For) -> Iterator[None]:
        starts = not self._loops and loop.kind == LoopKind.BY_LANE and loop.extent == loop.width
        if starts:
            self._array, self._first_places, self._used = self._scopes.fresh("held"), {}, 0
            self._scopes.line(f"{_SCALARS[loop.width][1]} {self._array}[{_MOST_VECTORS}];")
        self._loops += [loop] if starts or self._loops else []
        yield
        del self._loops[-1:]

    def take(self, load: Load, buffer: str) -> str | None:
        """The C for a scalar's value, if it is one of those that the iterations read one after another."""
        if not self._loops or not all(loop.kind.is_unrolled for loop in self._loops):
            return None
        shared, *inner = self._loops
        rows = [loop for loop in inner if loop.variable in load.symbols]
        count = highest(product(loop.width for loop in rows))
        dtype, kind = _SCALARS[shared.width]
        if load.dtype != dtype or stride_along(load.offset, shared.variable) != 1:
            return None
        if load not in self._first_places:
            if self._used + count > _MOST_VECTORS:
                return None
            self._first_places[load], self._used = self._used, self._used + count
        size = self._scopes.size
        place: Size = self._first_places[load] + flatten(
            [loop.variable for loop in rows], [loop.width for loop in rows]
        )
        firsts: list[Symbol] = [loop.variable for loop in (shared, *inner) if not any(loop is row for row in rows)]
        vector, address = f"{self._array}[{size(place)}]", f"&{buffer}[{size(load.offset - shared.variable)}]"
        self._scopes.line(f"if ({size(sum(firsts))} == 0) {vector} = TK_LOAD_WHOLE({kind}, {address});")
        lane = f"{vector}[{size(shared.variable)}]"
        return lane if dtype == F32 else f"TK_BITS(uint16_t, _Float16, {lane})"
