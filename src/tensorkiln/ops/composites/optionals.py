"""Optional values. Like a sequence, one is an object of the import that stands for tensors."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.core.errors import ModelError
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.sequences import TensorSequence


@dataclass(frozen=True)
class Maybe:
    is_present: Value
    """A boolean scalar."""
    content: Value | TensorSequence | None
    """None if it is never present. Otherwise it has a value in every run, which means nothing while it is absent."""

    def adopted_by(self, graph: Graph) -> Maybe:
        if self.content is None:
            return maybe(graph, None)
        content = graph.adopt(self.content) if isinstance(self.content, Value) else self.content.adopted_by(graph)
        return Maybe(graph.adopt(self.is_present), content)


def maybe(graph: Graph, given: Value | TensorSequence | Maybe | None) -> Maybe:
    return given if isinstance(given, Maybe) else Maybe(graph.constant(given is not None), given)


def unwrapped(given: Value | TensorSequence | Maybe) -> Value | TensorSequence:
    """The content of an optional, with a check that it is present. Anything else stays as it is."""
    if not isinstance(given, Maybe):
        return given
    message = "an optional value is needed, but is empty"
    if given.content is None:
        raise ModelError(message)
    given.is_present.graph.add_check(given.is_present, message)
    return given.content
