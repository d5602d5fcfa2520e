"""Random numbers."""

import zlib

from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.frontend.tflite.operators.layers import require_rank
from tensorkiln.frontend.tflite.registry import Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import random
from tensorkiln.ops.composites.shaping import require_sizes
from tensorkiln.ops.primitives.elementwise import cast
from tensorkiln.ops.primitives.reduce import softmax

_LIMITS = "The same numbers on every run, which are not LiteRT's."


def _key(node: Node) -> int:
    """Operators with the same seeds, or none, must still differ from each other."""
    return zlib.crc32(ascii((node.operator.name, node.operator.options)).encode())


@translates("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", limits=_LIMITS)
def draw(shape: Shape, *, node: Node) -> Value:
    require_sizes(node.graph, shape)
    distribution = random.uniform if node.operator.kind == "RANDOM_UNIFORM" else random.normal
    return distribution(node.graph, _key(node), shape, node.dtype)


@translates("MULTINOMIAL", limits=_LIMITS)
def multinomial(logits: Value, count: Size, *, node: Node) -> Value:
    require_rank(2, logits)
    require_sizes(node.graph, [count])
    return cast(random.categorical(_key(node), softmax(logits, 1), count), node.dtype)
