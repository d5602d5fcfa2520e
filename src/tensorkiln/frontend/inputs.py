"""A model's inputs: what the model declares, overridden by the `shapes` and `constants` options."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION, Dim
from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.errors import ModelError, SymbolicSizeError, UnsupportedError
from tensorkiln.core.symbolic import Size, Symbol, symbol
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.leaves import Input
from tensorkiln.graph.types import TensorType

SizeOption: TypeAlias = int | np.integer[Any] | str | Dim | None
Axis: TypeAlias = int | str | None
"""A fixed size, the name of a dimension, or None for a dimension that is shared with no other axis."""


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    dtype: DType
    axes: tuple[Axis, ...] | None
    """None: the model does not give the rank."""


def quoted(names: Iterable[object], most: int = 8) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "") or "none"


def chosen_outputs(outputs: object, known: Container[str], declared: Iterable[str]) -> list[str]:
    """The names in an `outputs` option, each once. They must be `known`; `declared` are the model's own outputs."""
    names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ModelError(f"outputs must be a list of one or more names, not {outputs!r}")
    if unknown := [name for name in names if not name or name not in known]:
        raise ModelError(f"the model has no value named {quoted(unknown)}; its outputs are {quoted(declared)}")
    return list(dict.fromkeys(names))


def not_known(name: str, value: Value) -> UnsupportedError:
    """The refusal of an operand that is only known at run time, with the option that would fix it."""
    behind, stack = {value}, [value]
    while stack:
        found = set(stack.pop().operands) - behind
        behind |= found
        stack += found
    ports = sorted(source.op.port for source in behind if isinstance(source.op, Input))
    start = f"{name!r} must be known at compile time, but depends on"
    if ports:
        return UnsupportedError(f"{start} the input {quoted(ports)}; fix that with constants=")
    return SymbolicSizeError(f"{start} symbolic dimensions; fix them with shapes= or constants=")


class InputOptions:
    strict_math = False
    """For the graph that the frontend makes."""
    signature: str | None = None
    """Which of the model's functions has these inputs, if not its main one."""
    fixes_batch = False
    """Where a format stores a size for a batch axis that it leaves open, that size is taken as fixed."""

    def __init__(
        self, shapes: Mapping[str, Sequence[SizeOption]] | None, constants: Mapping[str, object] | None
    ) -> None:
        for option, given in (("shapes", shapes), ("constants", constants)):
            if given is not None and not isinstance(given, Mapping):
                raise ModelError(f"{option} must be a dict with input names for keys, not {type(given).__name__}")
        self._dims: dict[str, Dim] = {}
        self.shapes = {name: self._read_shape(name, shape) for name, shape in (shapes or {}).items()}
        self.constants = dict(constants or {})
        if both := [name for name in self.shapes if name in self.constants]:
            raise ModelError(f"an input cannot be in both shapes and constants: {quoted(both)}")

    def _read_shape(self, name: str, shape: object) -> tuple[Axis, ...]:
        sizes = shape.tolist() if isinstance(shape, np.ndarray) else shape
        if not isinstance(sizes, tuple | list):
            raise ModelError(f"shapes[{name!r}] must be a tuple of sizes, not {shape!r}")
        return tuple(self._read_axis(name, size) for size in sizes)

    def _read_axis(self, name: str, size: object) -> Axis:
        match size:
            case None | "?" | int(-1):
                return None
            case int() | np.integer() if not isinstance(size, bool) and 0 <= int(size) <= LARGEST_DIMENSION:
                return int(size)
            case str() if size:
                return size
            case Dim():
                if self._dims.setdefault(size.name, size) != size:
                    raise ModelError(f"shapes has two dimensions with one name: {self._dims[size.name]} and {size}")
                return size.name
        raise ModelError(f"shapes[{name!r}] holds {size!r}; a size is an int from 0 to 2**31 - 1, a name or a Dim")

    def check_names(self, inputs: Collection[str]) -> None:
        for option, given in (("shapes", self.shapes), ("constants", self.constants)):
            if unknown := [name for name in given if name not in inputs]:
                raise ModelError(f"{option} names {quoted(unknown)}, but the model's inputs are {quoted(inputs)}")

    def bind(self, graph: Graph, inputs: Sequence[DeclaredInput]) -> dict[str, Value]:
        """Add each input to the graph, as a constant or with a size or a symbol for each axis."""
        variable = [declared for declared in inputs if declared.name not in self.constants]
        axes = self._choose_axes(variable)
        taken = {axis for shape in axes.values() for axis in shape}
        symbols: dict[str, Symbol] = {}
        values: dict[str, Value] = {}
        for declared in variable:
            shape: list[Size] = []
            for position, axis in enumerate(axes[declared.name]):
                if axis is None:
                    axis = _unused_name(f"{declared.name}_dim{position}", taken)
                    taken.add(axis)
                if isinstance(axis, str) and axis not in symbols:
                    usual = _usual_size(position, len(axes[declared.name]))
                    symbols[axis] = _symbol_for(self._dims.get(axis, Dim(axis)), usual)
                shape.append(symbols[axis] if isinstance(axis, str) else axis)
            values[declared.name] = self.add_input(graph, declared.name, TensorType(declared.dtype, tuple(shape)))
        fixed = [declared for declared in inputs if declared.name in self.constants]
        return values | {d.name: graph.constant(_read_constant(d, self.constants[d.name])) for d in fixed}

    def add_input(self, graph: Graph, name: str, type: TensorType) -> Value:
        """The value that the model sees."""
        return graph.add_input(name, type)

    def finish(self, graph: Graph) -> None:
        """Called when the graph has its outputs."""

    def _choose_axes(self, inputs: Sequence[DeclaredInput]) -> dict[str, tuple[Axis, ...]]:
        """What `shapes` says of a named dimension also holds in the inputs that it does not mention."""
        renamed: dict[Axis, Axis] = {}
        for declared in inputs:
            given = self.shapes.get(declared.name)
            if given is None and declared.axes is None:
                raise ModelError(
                    f"the model does not give the shape of input {declared.name!r}; pass it in shapes=, or with --shape"
                )
            if given is not None and declared.axes is not None:
                if len(given) != len(declared.axes):
                    raise ModelError(
                        f"shapes[{declared.name!r}] has {len(given)} axes, but the input is {list(declared.axes)}"
                    )
                pairs = zip(declared.axes, given, strict=True)
                renamed |= {old: new for old, new in pairs if isinstance(old, str) and new is not None}
        return {d.name: self.shapes.get(d.name, tuple(renamed.get(a, a) for a in d.axes or ())) for d in inputs}


def _unused_name(stem: str, taken: Collection[Axis]) -> str:
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


def _usual_size(axis: int, rank: int) -> int:
    """A guess from the position alone: a batch, the side of an image, or the length of a sequence."""
    return 1 if axis == 0 and rank >= 2 else 512 if rank >= 4 else 128


def _symbol_for(dim: Dim, usual: int) -> Symbol:
    high = LARGEST_DIMENSION if dim.max is None else dim.max
    return symbol(dim.name, dim.min, high, min(max(usual if dim.typical is None else dim.typical, dim.min), high))


def _read_constant(declared: DeclaredInput, given: object) -> Array:
    """A private copy in the input's type."""
    where = f"constants[{declared.name!r}]"
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{where} is not an array: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype != declared.dtype.numpy:
        raise ModelError(f"{where} must hold {declared.dtype.value} numbers, not {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(declared.dtype.numpy)
    if not declared.dtype.is_float and not np.array_equal(converted, array):
        raise ModelError(f"{where} holds numbers that do not fit the input's type, {declared.dtype.value}")
    if declared.axes is None:
        return converted
    if converted.ndim == 0:
        converted = converted.reshape((1,) * len(declared.axes))
    sizes = zip(declared.axes, converted.shape, strict=False)
    if converted.ndim != len(declared.axes) or any(isinstance(axis, int) and axis != size for axis, size in sizes):
        raise ModelError(f"{where} has the shape {list(array.shape)}, but the input is {list(declared.axes)}")
    return converted
