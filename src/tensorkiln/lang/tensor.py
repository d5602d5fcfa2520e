"""Tensors as users see them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape
from tensorkiln.kernel import expr as ir
from tensorkiln.lang.expr import Expr, Operand, same_type, shown, size_of, values
from tensorkiln.lang.sources import Fit, Formula, Source
from tensorkiln.lang.tracing import Trace


class Tensor:
    """An operator's input, or a stage. Indexing it gives an element, and an update may assign one."""

    __iter__ = None  # Otherwise Python would iterate by indexing, without end.

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        return tuple(map(shown, self._source.known_shape))

    @property
    def ndim(self) -> int:
        return len(self._source.extents)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._source.dtype.numpy

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Expr:
        at = indices if isinstance(indices, tuple) else (indices,)
        if len(at) != self.ndim:
            raise ModelError(f"{self._source.name} has {self.ndim} axes, and is read with {len(at)} indices")
        return Expr(self._read(at, ()))

    def __setitem__(self, indices: Operand | tuple[Operand, ...], value: Operand) -> None:
        source, assignments = self._source, Trace.current().assignments
        if not isinstance(source, Formula):
            raise ModelError(f"{source.name} is not a stage, so it cannot be assigned; copy it with lang.stage")
        if assignments is None:
            raise ModelError(f"an element of {source.name} can only be assigned inside a lang.update")
        assignments.append((values(self[indices])[0], same_type(value, source.dtype, f"what {source.name} is given")))

    def _read(self, indices: tuple[Operand, ...], done: Shape) -> ir.Expr:
        source, axis = self._source, len(done)
        if axis == len(indices):
            return source[done]
        if (position := size_of(indices[axis])) is not None:
            return self._read(indices, (*done, position))
        (value,), trace = values(indices[axis]), Trace.current()
        if not value.dtype.is_integer:
            raise ModelError(f"an index of {source.name} is {value.dtype.value}; make it an integer with astype")
        if source.extents[axis].fit == Fit.OPEN:
            raise ModelError(f"{source.name} has a boundary condition, so it cannot be read at an index from data")
        trace.lookups += 1
        name, size = f"lookup{trace.lookups}", source.known_shape[axis]
        return ir.lookup(name, value, size, lambda position: self._read(indices, (*done, position)))

    def __repr__(self) -> str:
        sizes = ", ".join("?" if extent.size is None else str(extent.size) for extent in self._source.extents)
        return f"<Tensor {self._source.name}: {self.dtype}[{sizes}]>"


def source_of(tensor: object, user: str) -> Source:
    if not isinstance(tensor, Tensor):
        raise ModelError(f"{user} must be an input or a stage, not {tensor!r}")
    return tensor._source
