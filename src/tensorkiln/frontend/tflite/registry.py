"""The table of TFLite operators.

An operator is translated by a plain function. The node's inputs fill its positional parameters, and its options the
parameters of their names. An annotation says how an input is wanted: as a `Value`, as `Quantized`, as either
(`Operand`), or as numbers that are known at compile time (`int`, `Ints`) or are sizes (`Size`, `Shape`).

A node with a quantised tensor takes the operator's `on_levels` translation. If there is none, and the operator does
not merely move elements, it is computed on real numbers and rounded to the nearest levels.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from inspect import Parameter
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorkiln.core.dtypes import DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.frontend.inputs import not_known
from tensorkiln.frontend.tflite.model import Operator, Tensor
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.analysis.measured import measured_sizes
from tensorkiln.ops.composites.quantized.tensors import Encoding, Quantized

Ints: TypeAlias = tuple[int, ...]
Operand: TypeAlias = Value | Quantized
Translation: TypeAlias = Callable[..., Value | Sequence[Value]]
"""After the node's outputs, it gives the new contents of each input that is a variable tensor."""
_T = TypeVar("_T", bound=Translation)


@dataclass(frozen=True)
class Node:
    """What a translation gets if it has a keyword parameter `node`."""

    graph: Graph
    operator: Operator

    @property
    def result(self) -> Tensor:
        return self.operator.outputs[0]

    @property
    def dtype(self) -> DType:
        return self.result.dtype

    @property
    def encoding(self) -> Encoding:
        if not self.result.read_encoding:
            raise ModelError("its result must be quantised, as its input is")
        return self.result.read_encoding()


@dataclass(frozen=True)
class Meaning:
    translate: Translation
    on_levels: Translation | None = None
    moves: bool = False
    """It rearranges or picks elements, so it takes any type, and quantised tensors as their levels."""
    takes_complex: bool = False
    limits: str = ""
    """For the docs."""


WITHIN_A_STEP = "On quantised tensors it is computed on real numbers, and may differ from LiteRT by a step."

BUILTIN: dict[str, Meaning] = {}
CUSTOM: dict[str, Meaning] = {}


def translates(*names: str, custom: bool = False, **details: Any) -> Callable[[_T], _T]:
    def decorate(translate: _T) -> _T:
        (CUSTOM if custom else BUILTIN).update(dict.fromkeys(names, Meaning(translate, **details)))
        return translate

    return decorate


def on_levels(*names: str) -> Callable[[_T], _T]:
    def decorate(translate: _T) -> _T:
        BUILTIN.update({name: replace(BUILTIN[name], on_levels=translate) for name in names})
        return translate

    return decorate


def real(x: Operand) -> Value:
    return x.real() if isinstance(x, Quantized) else x


def levels(x: Operand) -> Value:
    return x.levels if isinstance(x, Quantized) else x


@cache
def _parameters(translate: Translation) -> Mapping[str, Parameter]:
    return inspect.signature(translate, eval_str=True).parameters


def call(translate: Translation, node: Node, inputs: Sequence[Operand | None]) -> list[Value]:
    """An omitted input is None. An option with no parameter is one that LiteRT ignores too, or that a type repeats."""
    remaining, named = list(inputs), {**node.operator.options, "node": node}
    positional: list[object] = []
    keywords: dict[str, object] = {}
    for name, parameter in _parameters(translate).items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            if not inputs or (None in remaining and parameter.annotation != Operand | None):
                raise ModelError("an input is missing")
            positional, remaining = [*positional, *(x and _converted(parameter, x) for x in remaining)], []
            continue
        given = remaining.pop(0) if remaining and parameter.kind is not Parameter.KEYWORD_ONLY else None
        argument = named.get(name, parameter.default) if given is None else _converted(parameter, given)
        if argument is Parameter.empty:
            raise ModelError(f"{name!r} is missing")
        if parameter.kind is Parameter.KEYWORD_ONLY:
            keywords[name] = argument
        else:
            positional.append(argument)
    if any(remaining):
        raise ModelError(f"it cannot take {len(inputs)} inputs")
    with np.errstate(all="ignore"):
        results = translate(*positional, **keywords)
    return [results] if isinstance(results, Value) else list(results)


def _converted(parameter: Parameter, given: Operand) -> object:
    name, kind, value = parameter.name, parameter.annotation, levels(given)
    if kind in (Operand, Operand | None):
        return given
    if kind is Quantized:
        if not isinstance(given, Quantized):
            raise UnsupportedError(f"{name!r} must be quantised, as its other tensors are")
        return given
    if kind in (Value, Value | None):
        return value
    if not value.dtype.is_integer:
        raise ModelError(f"{name!r} must hold integers, not {value.type}")
    if kind in (Shape, Size):
        numbers = measured_sizes(value, "size")
    elif value.data is None:
        raise not_known(name, value)
    else:
        numbers = tuple(value.data.ravel().tolist())
    if kind in (Shape, Ints):
        return numbers
    if len(numbers) != 1:
        raise ModelError(f"{name!r} must be a single number, not {value.type}")
    return numbers[0]
