"""A key for each draw of random numbers in a program."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.core.dtypes import I64, U64
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.ops.composites.random import hashed
from tensorkiln.ops.primitives import elementwise as ew


class Keys:
    def __init__(self, graph: Graph, seed_input: str | None) -> None:
        """The first draw adds an int64 input of this name to the graph. Without one, every run draws the same."""
        self._graph, self._seed_input = graph, seed_input
        self._passes: list[Value] = []
        self._draws = 0

    def fresh(self, graph: Graph) -> Value:
        """It differs from every other key of the run."""
        self._draws += 1
        key = graph.constant(self._draws, U64)
        for number in (self._seed(), *self._passes):
            key = hashed(hashed(key, graph.constant(0, U64)), ew.cast(graph.adopt(number), U64))
        return key

    @contextmanager
    def in_pass(self, number: Value) -> Iterator[None]:
        """Around the body of a loop."""
        self._passes.append(number)
        try:
            yield
        finally:
            self._passes.pop()

    def _seed(self) -> Value:
        if self._seed_input is None:
            return self._graph.constant(0, I64)
        return self._graph.add_input(self._seed_input, TensorType(I64, ()))
