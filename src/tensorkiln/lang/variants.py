"""Direct calls: a compiled variant for each kind of input, with sizes left symbolic where the definition allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.dim import LARGEST_DIMENSION, Dim
from tensorkiln.core.dtypes import DType
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.core.symbolic import Size, Symbol, symbol
from tensorkiln.graph.types import TensorType
from tensorkiln.lang.bound import BoundOperator, result_type
from tensorkiln.lang.definition import Attributes, Definition
from tensorkiln.lang.inputs import Input, Padding
from tensorkiln.lang.tracing import SizesNeeded
from tensorkiln.runtime.model import Model
from tensorkiln.schedules.cpu.stage_loops import MOST_CHANNELS

Kinds: TypeAlias = tuple[tuple[np.dtype[Any], int] | None, ...]
"""Each input's element type and rank."""
_Settings: TypeAlias = tuple[tuple[str, Hashable, Hashable], ...]
"""Each attribute's name, its value, and what tells that from values that are only equal to it."""
_Axis: TypeAlias = tuple[int, int]
_MOST_VARIANTS = 64
_USUAL_SIDE = 256
_FEWEST_PIXELS = 64
"""In a row. With fewer, a variant for its channels would not repay its compile."""


@dataclass(frozen=True)
class Variant:
    inputs: Sequence[TensorType | None]
    results: Sequence[TensorType]
    source: BoundOperator

    @cached_property
    def model(self) -> Model:
        return Model(build(self.source, Options()))

    @cached_property
    def interleaved(self) -> list[_Axis]:
        """The inputs' axes in front of their rows that become the last of a result, as planes of colour do."""
        last = {result.shape[-1] for result in self.results if len(result.shape) > 2}
        planes = ((n, a, size) for n, each in enumerate(self.inputs) if each for a, size in enumerate(each.shape[:-2]))
        return [(number, axis) for number, axis, size in planes if isinstance(size, Symbol) and size in last]


class Variants:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._fixed: dict[tuple[Kinds, _Settings], tuple[_Axis, ...]] = {}
        """The axes whose sizes the definition has asked for so far."""
        self._variant: Callable[..., Variant] = lru_cache(_MOST_VARIANTS)(self._make)

    def find(
        self, kinds: Kinds, shapes: Sequence[Sequence[Any]], attributes: Attributes, padding: Padding | None = None
    ) -> Variant:
        """A size is only made an int if the definition needs it, so PyTorch's symbolic ones mostly stay so."""
        settings = tuple([(name, *_hashable(name, value)) for name, value in attributes.items()])
        channels = tuple([(number, len(shape) - 1) for number, shape in enumerate(shapes) if _has_channels(shape)])
        others = [(n, a) for n, shape in enumerate(shapes) if channels and _mixes_channels(shape) for a in (0, 1)]
        while True:
            fixed = (*self._fixed.get((kinds, settings), ()), *channels, *others)
            try:
                sizes = tuple([(at, int(shapes[at[0]][at[1]])) for at in fixed])
                variant = self._variant(kinds, settings, sizes, channels, padding)
                if not (
                    planes := [(n, a) for n, a in variant.interleaved if _has_channels((shapes[n][-1], shapes[n][a]))]
                ):
                    return variant
                others += planes
            except SizesNeeded as needed:
                asked = [at for at, size in self._symbols(kinds, channels).items() if size in needed.symbols]
                if set(asked) <= set(fixed):
                    raise
                self._fixed[kinds, settings] = (*self._fixed.get((kinds, settings), ()), *asked)

    def _symbols(self, kinds: Kinds, channels: Container[_Axis]) -> dict[_Axis, Symbol]:
        return {
            (number, axis): symbol(f"{self._definition.input_name(number)}_dim{axis}", 0, LARGEST_DIMENSION, guess)
            for number, kind in enumerate(kinds)
            if kind
            for axis, guess in enumerate(_usual_shape(kind[1] - ((number, kind[1] - 1) in channels)))
        }

    def _make(
        self,
        kinds: Kinds,
        settings: _Settings,
        fixed: tuple[tuple[_Axis, int], ...],
        channels: tuple[_Axis, ...],
        padding: Padding | None,
    ) -> Variant:
        """Sizes that must be equal get one symbol, so that the kernel has no guard between them."""
        attributes = {name: value for name, value, _ in settings}
        sizes: dict[_Axis, Size] = {**self._symbols(kinds, channels), **dict(fixed)}
        while True:
            types = [
                k and TensorType(_dtype(k[0]), tuple(sizes[n, a] for a in range(k[1]))) for n, k in enumerate(kinds)
            ]
            try:
                algorithm = self._definition.trace([t and TensorType(t.dtype.wide, t.shape) for t in types], attributes)
            except SizesNeeded:
                raise
            except ModelError as error:
                raise ModelError(f"{self._definition.name}: {error}") from error
            if not (merge := algorithm.trace.first_merge(list(sizes.values()))):
                break
            sizes = {at: merge(size) for at, size in sizes.items()}
        dtypes = [each.dtype for each in types if each]
        results = [TensorType(result_type(x.dtype, dtypes), x.shape) for x in algorithm.results if x]
        inputs = [each and Input(tuple(map(_declared, each.shape)), each.dtype.numpy) for each in types]
        outs: list[Input | None] = []
        if padding:
            for number, axis in enumerate(padding.inputs):
                if (given := inputs[number]) and axis is not None:
                    stride = Dim(f"{self._definition.input_name(number)}_stride", typical=_USUAL_SIDE)
                    inputs[number] = replace(given, row_stride=stride, row_axis=axis)
            outs = [out and _padded_out(f"out{number}", *out) for number, out in enumerate(padding.outs)]
        return Variant(types, results, BoundOperator(self._definition, inputs, attributes, outs))


def _padded_out(name: str, axis: int, dtype: np.dtype[Any], rank: int) -> Input:
    """Its sizes have names of their own, which the run then compares with the result's."""
    stride = Dim(f"{name}_stride", typical=_USUAL_SIDE)
    return Input([f"{name}_dim{n}" for n in range(rank)], dtype, row_stride=stride, row_axis=axis)


def _hashable(name: str, value: object) -> tuple[Any, Any]:
    """With lists as tuples, and its exact kind: 0, 0.0, -0.0 and False are equal but give different formulas."""
    if isinstance(value, list | tuple):
        pairs = [_hashable(name, each) for each in value]
        items = value if hasattr(value, "_fields") else tuple([item for item, _ in pairs])
        return items, (type(items), *[kind for _, kind in pairs])
    try:
        hash(value)
    except TypeError:
        raise InputError(f"the attribute {name} cannot hold a {type(value).__name__}; pass arrays as inputs") from None
    return value, (type(value), isinstance(value, float | np.floating) and math.copysign(1, value))


def _mixes_channels(shape: Sequence[Any]) -> bool:
    """Whether it may be a colour matrix, whose rows are then the channels of a result."""
    return len(shape) == 2 and all(type(size) is int and size <= MOST_CHANNELS for size in shape)


def _has_channels(shape: Sequence[Any]) -> bool:
    """Whether it looks like rows of interleaved pixels, whose vectors cannot run along the last axis."""
    is_plain = len(shape) > 1 and type(shape[-1]) is type(shape[-2]) is int
    return is_plain and 0 < shape[-1] <= MOST_CHANNELS and shape[-2] >= _FEWEST_PIXELS


def _usual_shape(rank: int) -> tuple[int, ...]:
    """It steers tasks and tiles. With the first call's sizes, a later call's speed would be a matter of luck."""
    return (1 << 16,) if rank == 1 else ((4,) * rank + (_USUAL_SIDE, _USUAL_SIDE))[-rank:] if rank else ()


def _declared(size: Size) -> int | Dim:
    assert isinstance(size, int | Symbol)
    return size if isinstance(size, int) else Dim(size.name, typical=size.typical)


def _dtype(dtype: np.dtype[Any]) -> DType:
    try:
        return DType(dtype.name)
    except ValueError:
        raise InputError(f"an operator cannot take an array of {dtype}") from None
