"""The types of an operator's tensors, and how those with padded rows lie in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.core.dim import LARGEST_DIMENSION, Dim
from tensorkiln.core.dtypes import BF16, NATIVE_TYPES, U8, Array, DType
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.core.symbolic import Symbol, product
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.ops.primitives.custom import PaddedRows
from tensorkiln.ops.primitives.reindex import reindex

Arrays: TypeAlias = dict[str, Array]
_FEWEST_ELEMENTS, _SHORTEST_ROW = 4096, 16
"""With less, copying an array's rows together costs less than another compile, or than reading them apart."""


@dataclass(frozen=True)
class Input:
    """Stands for an array in `Operator.bind`. A size is an int, a name or a `Dim`."""

    shape: Sequence[int | str | Dim]
    dtype: DTypeLike = "float32"
    _: KW_ONLY
    row_stride: int | str | Dim | None = None
    """If its rows are padded: the elements from the start of one to that of the next."""
    row_axis: int = 0
    """The axis that counts those rows. A row is all the axes after it."""


class Port(NamedTuple):
    """An `Input` that has been checked."""

    dtype: DType
    shape: Sequence[int | str | Dim]
    row_stride: int | str | Dim | None = None
    row_axis: int = 0


def as_port(name: str, given: object) -> Port:
    """An array stands for a dense one of its shape."""
    if not isinstance(given, Input | np.ndarray):
        raise InputError(f"{name} must be a lang.Input or an array, not {type(given).__name__}")
    try:
        dtype = BF16 if str(given.dtype) == BF16.value else DType(np.dtype(given.dtype).name)
    except (TypeError, ValueError):
        raise ModelError(f"{name} cannot have the element type {given.dtype!r}") from None
    if not isinstance(given, Input) or given.row_stride is None:
        return Port(dtype, given.shape)
    if given.row_axis not in range(len(given.shape) - 1):
        raise ModelError(f"the row_axis of {name} must be one of its axes before the last, not {given.row_axis!r}")
    return Port(dtype, given.shape, given.row_stride, given.row_axis)


class Ports(InputOptions):
    """Adds an operator's inputs to a graph, and names the sizes of the buffers for its results.

    A tensor with padded rows is passed as those rows with their padding, so its own shape does not give all its sizes.
    With `passes_shapes`, an empty input `NAME_shape` then does. Without, they are dimensions that no input has.
    """

    def __init__(
        self,
        inputs: Mapping[str, Port],
        outs: Mapping[str, Port],
        constants: Mapping[str, object],
        passes_shapes: bool,
    ) -> None:
        self._tensors, self._passes_shapes = {**inputs, **outs}, passes_shapes
        self._is_out = outs.__contains__
        self.outs: dict[str, tuple[TensorType, PaddedRows | None]] = {}
        shapes = {
            name: each.shape if each.row_stride is None else (*each.shape, each.row_stride)
            for name, each in self._tensors.items()
            if name not in constants
        }
        super().__init__(shapes, constants)

    def values(self, graph: Graph) -> dict[str, Value]:
        return self.bind(graph, [DeclaredInput(name, x.dtype, None) for name, x in self._tensors.items()])

    def add_input(self, graph: Graph, name: str, type: TensorType) -> Value:
        given, sizes, rows = self._tensors[name], type.shape, None
        if given.row_stride is not None:
            type, rows = TensorType(type.dtype, sizes[:-1]), PaddedRows(given.row_axis, sizes[-1])
            row = product(type.shape[rows.axis + 1 :])
            graph.require(rows.stride - row, f"the row stride of {name} must be at least the length of a row, {row}")
        if self._is_out(name):
            self.outs[name], value = (type, rows), graph.constant(np.zeros((), np.uint8))
        elif rows:
            stored = graph.add_input(name, TensorType(type.dtype, rows.stored_shape(type.shape)))
            value = reindex(stored, type.shape, lambda *at: rows.position(at, type.shape))
        else:
            value = graph.add_input(name, type)
        if missing := [size for size in sizes if isinstance(size, Symbol) and size not in graph.dimensions]:
            if self._passes_shapes:
                graph.add_input(f"{name}_shape", TensorType(U8, (0, *sizes)))
            else:
                graph.other_dimensions += missing
        return value


@dataclass(frozen=True)
class Padding:
    """Which of a direct call's arrays are used in place although their rows are padded: the axis that counts those."""

    inputs: tuple[int | None, ...]
    outs: tuple[tuple[int, np.dtype[Any], int] | None, ...]
    """With the element type and the rank."""

    @staticmethod
    def of(inputs: Sequence[Array | None], outs: Sequence[Array]) -> Padding | None:
        arrays = [array for array in (*inputs, *outs) if array is not None]
        if all(array.flags.c_contiguous for array in arrays):
            return None
        axes = [_row_axis(array) for array in arrays]
        spans = [array if axis is None else _with_gaps(array, axis) for array, axis in zip(arrays, axes, strict=True)]
        written: list[tuple[int, np.dtype[Any], int] | None] = []
        for place, out in enumerate(outs, len(arrays) - len(outs)):
            # The runtime would write any other by way of a copy, and that would take in the gaps.
            is_apart = not any(np.may_share_memory(spans[place], span) for span in spans if span is not spans[place])
            is_direct = is_apart and out.flags.writeable and out.dtype in (each.numpy for each in NATIVE_TYPES)
            written.append((axis, out.dtype, out.ndim) if is_direct and (axis := axes[place]) is not None else None)
        read = tuple(None if array is None else _row_axis(array) for array in inputs)
        if not any(written):
            return Padding(read, ()) if any(axis is not None for axis in read) else None
        return Padding(read, tuple(written))

    def expose(self, inputs: Mapping[str, Array | None], outs: Mapping[str, Array]) -> tuple[Arrays, Arrays]:
        """The arrays as `Ports` declares them: each such one with its gaps, and with its shape among the inputs."""
        shapes: Arrays = {}

        def exposed(name: str, array: Array, axis: int | None) -> Array:
            if axis is None:
                return array
            shapes[f"{name}_shape"] = np.empty((0, *array.shape, array.strides[axis] // array.itemsize), np.uint8)
            return _with_gaps(array, axis)

        read = {
            name: exposed(name, array, axis)
            for (name, array), axis in zip(inputs.items(), self.inputs, strict=True)
            if array is not None
        }
        axes = [out and out[0] for out in self.outs] or [None] * len(outs)
        written = {name: exposed(name, array, axis) for (name, array), axis in zip(outs.items(), axes, strict=True)}
        return read | shapes, written


def _row_axis(array: Array) -> int | None:
    """If an array is dense but for gaps between its rows, and worth using in place: the axis that counts the rows."""
    flags, shape, strides = array.flags, array.shape, array.strides
    if flags.c_contiguous or array.size < _FEWEST_ELEMENTS or not (flags.aligned and array.dtype.isnative):
        return None
    dense = [*(size * stride for size, stride in zip(shape[1:], strides[1:], strict=True)), array.itemsize]
    match [axis for axis, stride in enumerate(strides) if stride != dense[axis]]:
        case [axis] if _SHORTEST_ROW * array.itemsize <= dense[axis] < strides[axis] <= LARGEST_DIMENSION:
            return axis
    return None


def _with_gaps(array: Array, axis: int) -> Array:
    """The last row's gap may lie outside the array's memory, so only a kernel may be given this."""
    shape = (*array.shape[: axis + 1], array.strides[axis] // array.itemsize)
    return np.lib.stride_tricks.as_strided(array, shape, (*array.strides[: axis + 1], array.itemsize))
