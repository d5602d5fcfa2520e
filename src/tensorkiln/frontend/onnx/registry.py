"""The table of ONNX operators.

An operator is translated by a plain function whose signature is all that the importer knows of it. The node's
inputs fill the positional parameters, and its attributes the parameters of their names, so one function serves
the versions before and after an attribute became an input. Annotations say what each must be: a `Value`, a
`TensorSequence`, or something known at compile time (see `arguments`). An attribute without a parameter is refused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.sequence_flow import Carried

OLDEST_OPSET, NEWEST_OPSET = 7, 29
ML_DOMAIN, NEWEST_ML_OPSET = "ai.onnx.ml", 5


@dataclass(frozen=True)
class Withheld:
    """Stands for a result that cannot be computed. The node is refused only if something needs that result."""

    reason: str


Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]
IntArray: TypeAlias = NDArray[np.int64]
FloatArray: TypeAlias = NDArray[np.float32]
"""These two are for lists that may have millions of elements."""
Subgraph: TypeAlias = Callable[[Graph, Sequence[Carried]], Sequence[Carried]]
"""Calling it imports it into a graph, with these values for its inputs."""
Translation: TypeAlias = Callable[..., Carried | Sequence[Carried | Withheld]]
_T = TypeVar("_T", bound=Translation)


@dataclass(frozen=True)
class Node:
    """What a translation gets if it has a keyword parameter `node`."""

    graph: Graph
    opset: int
    outputs: int
    assumed: Mapping[Size, bool]
    """For each size that has been asked about with `IsItOne`, the answer on this path."""
    run_seed: Callable[[], Value] | None = None
    """Gives an integer that differs from run to run, if the model is to have one."""


class IsItOne(Exception):
    """A rank depends on whether a symbolic size is 1. The importer translates the node again for each answer."""

    def __init__(self, size: Size) -> None:
        self.size = size


@dataclass(frozen=True)
class Operator:
    since: int
    translate: Translation | None
    """None: the function body that the standard gives for it is imported."""
    limits: str

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        assert self.translate is not None
        return inspect.signature(self.translate, eval_str=True).parameters


OPERATORS: dict[str, list[Operator]] = {}
"""The meanings of each name, oldest first."""


CONTRIB_OPERATORS: dict[tuple[str, str], Operator] = {}
"""Those that ONNX Runtime adds to the standard's, by domain and name. They have one version each."""


ML_OPERATORS: dict[str, Operator] = {}
"""Those of `ML_DOMAIN`. One translation serves all the versions of each."""


def register(name: str, translate: Translation | None, since: int = OLDEST_OPSET, limits: str = "") -> None:
    """`translate` gives the meaning from opset `since` until the next one registered. `limits` goes into the docs."""
    meanings = [*OPERATORS.get(name, []), Operator(since, translate, limits)]
    OPERATORS[name] = sorted(meanings, key=lambda meaning: meaning.since)


def translates(name: str, since: int = OLDEST_OPSET, limits: str = "") -> Callable[[_T], _T]:
    def decorate(translate: _T) -> _T:
        register(name, translate, since, limits)
        return translate

    return decorate


def with_attributes_of(other: Callable[..., object]) -> Callable[[_T], _T]:
    """For a translation that passes `**attributes` on to `other`, whose keyword parameters become its attributes."""

    def decorate(translate: _T) -> _T:
        own, theirs = (inspect.signature(each, eval_str=True).parameters.values() for each in (translate, other))
        parameters = [
            *(p for p in own if p.kind is not p.VAR_KEYWORD),
            *(p for p in theirs if p.kind is p.KEYWORD_ONLY),
        ]
        vars(translate)["__signature__"] = inspect.Signature(parameters)
        return translate

    return decorate


def contrib(name: str, limits: str = "", domain: str = "com.microsoft") -> Callable[[_T], _T]:
    def decorate(translate: _T) -> _T:
        CONTRIB_OPERATORS[domain, name] = Operator(1, translate, limits)
        return translate

    return decorate


def translates_ml(name: str, limits: str = "") -> Callable[[_T], _T]:
    def decorate(translate: _T) -> _T:
        ML_OPERATORS[name] = Operator(1, translate, limits)
        return translate

    return decorate
