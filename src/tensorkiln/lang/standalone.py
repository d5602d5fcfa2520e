"""An operator and its gradients as algorithms alone, with no graph around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkiln.core.dtypes import DType
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, alias
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.copying import copied
from tensorkiln.kernel.expr import Expr, transform
from tensorkiln.kernel.traced import Port, TracedOperator
from tensorkiln.lang import calls
from tensorkiln.lang.definition import Attributes, Definition, Types
from tensorkiln.lang.nodes import Algorithm

_NAMES = {function: name.lower() for name, function in vars(calls).items() if isinstance(function, calls.Function)}


@dataclass(frozen=True)
class Standalone:
    types: Types
    """The inputs', as they are stored. Sizes that must be equal have one symbol."""
    algorithm: Algorithm

    @staticmethod
    def trace(definition: Definition, types: Types, attributes: Attributes) -> Standalone:
        while True:
            algorithm = definition.trace([t and replace(t, dtype=t.dtype.wide) for t in types], attributes)
            if not (merge := algorithm.trace.first_merge([size for t in types if t for size in t.shape])):
                return Standalone(types, algorithm)
            types = [t and TensorType(t.dtype, tuple(map(merge, t.shape))) for t in types]

    def operator(self, stored: Sequence[DType]) -> TracedOperator:
        """Given the type in which each result is stored."""
        pairs = zip(self.algorithm.parameters, self.types, strict=True)
        inputs = tuple(Port(tensor.name, tensor, given.dtype) for tensor, given in pairs if tensor and given)
        scheduler = self.algorithm.scheduler
        # A schedule may store a copy of an input.
        staged = {port.tensor: alias(port.tensor.name, port.tensor) for port in inputs if scheduler}
        copies: dict[Tensor, Tensor] = {}
        outputs = []
        for number, (result, dtype) in enumerate(zip(filter(None, self.algorithm.results), stored, strict=True)):
            # Results keep sharing the stages that they share.
            copy = copied(result, staged, _with_builtins, lambda stage, copy: _first_copy(copies, stage, copy))
            outputs.append(Port("output" if len(stored) == 1 else f"output_{number}", copy, dtype))
        return TracedOperator(inputs, tuple(outputs), self.algorithm.trace.requirements, scheduler)


def _first_copy(copies: dict[Tensor, Tensor], stage: Stage, copy: Stage) -> Stage:
    first = copies.setdefault(stage, copy)
    assert isinstance(first, Stage)
    return first


def _with_builtins(formula: Expr) -> Expr:
    def named(node: Expr) -> Expr:
        return Builtin(node.dtype, _NAMES[node.function], node.operands) if isinstance(node, calls.Call) else node

    return transform(formula, named)
