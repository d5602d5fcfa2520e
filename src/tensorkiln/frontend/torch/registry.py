"""The table of ATen operators.

An operator is translated by a plain function. It gets the positional arguments of the operator's schema in order, with
defaults filled in, and those keyword arguments that it has a parameter for. Narrow tensors, such as float16, arrive
widened. Its results are then given the element types that PyTorch recorded, so type promotion is PyTorch's own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import Size
from tensorkiln.frontend.torch.keys import Keys
from tensorkiln.frontend.torch.scalars import Operand, as_value
from tensorkiln.frontend.torch.tensors import element_type
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.narrow import Narrow
from tensorkiln.ops.primitives.primitive import normalize_axes, normalize_axis

Ints: TypeAlias = Sequence[int]
Sizes: TypeAlias = Sequence[Size]
Translation: TypeAlias = Callable[..., object]
_T = TypeVar("_T", bound=Translation)

TRAINING = "training mode is not implemented; call model.eval() first"


@dataclass(frozen=True)
class Scope:
    """The state of the importer in one FX graph."""

    known: Mapping[fx.Node, Any]
    """What the nodes so far were translated to."""
    keys: Keys
    walk: Callable[[fx.GraphModule, Sequence[object], Graph], list[Value]]
    """Translates another FX graph with these inputs, into the given graph."""


@dataclass(frozen=True)
class Node:
    """What a translation gets if it has a keyword parameter `node`."""

    graph: Graph
    source: fx.Node
    scope: Scope

    def example_of(self, position: int) -> Any:
        """The traced tensor for a positional argument."""
        argument = self.source.args[position]
        assert isinstance(argument, fx.Node)
        return argument.meta["val"]

    @property
    def result_type(self) -> DType:
        """That of the first result, or of its parts if it is complex."""
        return element_type(tree_leaves(self.source.meta["val"])[0].dtype.to_real())

    @property
    def gives_complex(self) -> bool:
        return gives_complex(self.source)

    def promoted(self, operand: Operand) -> Value:
        """In the type that the result is computed in."""
        return as_value(self.graph, operand, self.result_type.wide)


@dataclass(frozen=True)
class Operator:
    translate: Translation
    narrow: Narrow

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.translate).parameters


OPERATORS: dict[str, Operator] = {}
"""By the name of the overload, such as `aten::add.Tensor`. What is not here, PyTorch is asked to decompose."""
HIGHER_ORDER: dict[str, Translation] = {}
"""Those that take graphs and have no schema. A translation gets the node, and then its arguments as they are."""


def gives_complex(node: fx.Node) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves(node.meta.get("val")))


def operator_name(target: object) -> str:
    return target._name if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))


def translates(*names: str, narrow: Narrow = Narrow.WIDENED) -> Callable[[_T], _T]:
    def decorate(translate: _T) -> _T:
        OPERATORS.update({name if "::" in name else f"aten::{name}": Operator(translate, narrow) for name in names})
        return translate

    return decorate


def translates_higher_order(name: str) -> Callable[[_T], _T]:
    def decorate(translate: _T) -> _T:
        HIGHER_ORDER[name] = translate
        return translate

    return decorate


def axis_of(x: Value, dim: int) -> int:
    """PyTorch lets a scalar have the axes 0 and -1."""
    return normalize_axis(dim, max(x.rank, 1))


def axes_of(x: Value, dims: Ints | int | None) -> Ints:
    """No axes stand for all."""
    dims = [dims] if isinstance(dims, int) else dims
    return normalize_axes(dims, x.rank) if dims and x.rank else range(x.rank)
