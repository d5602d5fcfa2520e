"""Optional values, which exporters write for a variable that may be None."""

from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.registry import Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.optionals import Maybe, maybe, unwrapped
from tensorkiln.ops.composites.sequence_flow import Carried


@translates("Optional", 15)
def optional(x: Carried | None = None, *, node: Node, type: pb.TypeProto | None = None) -> Maybe:
    """An empty one takes its type from the values that it meets, since the declared one need not give a rank."""
    return maybe(node.graph, x)


@translates("OptionalHasElement", 15)
def has_element(x: Carried | None = None, *, node: Node) -> Value:
    return maybe(node.graph, x).is_present


@translates("OptionalGetElement", 15, "An empty one fails the run.")
def get_element(x: Carried) -> Carried:
    return unwrapped(x)
