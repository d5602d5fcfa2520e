"""What users add to the frontends: their own operators, and sources that build their own graphs."""

from __future__ import annotations

import runpy
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.traced import TracedOperator


class CustomOperator(ABC):
    @abstractmethod
    def _translate(
        self, graph: Graph, operands: Sequence[Value | None], attributes: Mapping[str, object]
    ) -> list[Value]:
        """The results, for operands of which an omitted one is None."""


CustomOperators: TypeAlias = Mapping[str, CustomOperator]
"""By `domain::name`, or by the bare name of a standard ONNX operator."""

REGISTERED_WITH_TORCH: dict[str, CustomOperator] = {}
"""Those that `tensorkiln.torch.custom_op` has made, which an exported program may call with no further word."""


class GraphSource(ABC):
    """A source that builds its own graph."""

    name: str

    @abstractmethod
    def _build(self, options: InputOptions, outputs: Iterable[str] | None) -> Graph: ...


class OperatorSource(GraphSource):
    """One that is a single operator, which a back end may also take as its algorithms."""

    @abstractmethod
    def _trace(self) -> TracedOperator: ...

    @abstractmethod
    def _trace_gradient(self, input: str) -> TracedOperator:
        """It takes the operator's inputs, and then the gradient for each of its outputs."""


def defined_in(file: str, name: str) -> GraphSource:
    """The source that a Python file gives this name. The file is run as an imported module is, so not as `__main__`."""
    if not Path(file).is_file():
        raise ModelError(f"there is no file {file}")
    sys.path.insert(0, folder := str(Path(file).resolve().parent))  # As for a script, its neighbours can be imported.
    try:
        found = runpy.run_path(file).get(name)
    finally:
        sys.path.remove(folder)
    if not isinstance(found, GraphSource):
        raise ModelError(f"{name} in {file} must be a bound operator, such as blur.bind(lang.Input((480, 640)))")
    return found


def checked_operators(operators: object) -> CustomOperators:
    if operators is None:
        return {}
    if not isinstance(operators, Mapping):
        raise ModelError(
            f"operators must be a dict such as {{'com.example::Name': op}}, not {type(operators).__name__}"
        )
    for name, operator in operators.items():
        if not (isinstance(name, str) and isinstance(operator, CustomOperator)):
            raise ModelError(f"operators[{name!r}] must be made with tensorkiln.lang.operator, but is {operator!r}")
    return operators
