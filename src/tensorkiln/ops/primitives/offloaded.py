"""A part of a model that a provider runs. It gives several results, which `Result` nodes pick."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.core.dtypes import BOOL, Array
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Shape
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.ops.primitives.control import Result


@dataclass(frozen=True, eq=False, repr=False)
class Offloaded(Op):
    """`tensorkiln_provider`, in runtime/c/device_api.h, is what runs it. It is never in a branch or a loop."""

    folds = False
    has_results = True
    provider: str
    types: tuple[TensorType, ...]
    """Those of its results."""
    arguments: Shape
    """The sizes that the provider's `prepare` gets. None may depend on the data."""
    code: bytes
    """What the provider's `open` gets."""

    @property
    def name(self) -> str:
        return self.provider

    @property
    def sizes(self) -> Shape:
        return self.arguments

    def __str__(self) -> str:
        return self.name

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(BOOL, ())

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        raise UnsupportedError(f"the interpreter cannot run a partition of {self.provider}")


def offload(graph: Graph, op: Offloaded, operands: Sequence[Value], origins: Sequence[str]) -> list[Value]:
    """The results of a partition that stands for the source nodes named in `origins`."""
    with graph.deriving_from(origins):
        node = graph.add(op, *operands)
    return [graph.add(Result(number, type), node) for number, type in enumerate(op.types)]
