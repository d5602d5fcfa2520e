"""How a frontend's translations meet the narrow element types, such as float16.

Most never see one. They get their operands widened, and the frontend then marks their results with `held_as`, which
gives them a narrow type without rounding them to it.
"""

from collections.abc import Iterable
from enum import Enum, auto

from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.conversions import is_held_wide


class Narrow(Enum):
    """How a translation gets its narrow operands."""

    WIDENED = auto()
    MOVED = auto()
    """As they are, since it only moves elements, unless that would round a result that is still wide."""
    SEEN = auto()
    """As they are, and it chooses the types of its results."""

    def widens(self, operands: Iterable[object]) -> bool:
        narrow = [x for x in operands if isinstance(x, Value) and x.dtype.is_narrow]
        return any(self is Narrow.WIDENED or (self is Narrow.MOVED and is_held_wide(x)) for x in narrow)
