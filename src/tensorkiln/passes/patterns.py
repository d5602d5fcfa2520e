"""Small questions that rewrite rules ask of a value."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorkiln.core.dtypes import Array
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.elementwise import Elementwise

_COMMUTATIVE = (ew.add, ew.multiply, ew.maximum, ew.minimum)


def operands_of(value: Value, op: Elementwise) -> Iterator[tuple[Value, ...]]:
    """The operands if the value is this operator, in each order that means the same."""
    if value.op is op:
        yield value.operands
        if op in _COMMUTATIVE:
            yield value.operands[::-1]


def with_constant(value: Value, op: Elementwise) -> tuple[Value, Array] | None:
    """`(x, c)` if the value is `op(x, c)` for a constant that does not enlarge `x`."""
    found = ((x, c.data) for x, c in operands_of(value, op) if c.data is not None and x.shape == value.shape)
    return next(found, None)


def with_scalar(value: Value, op: Elementwise, number: float) -> Value | None:
    """`x` if the value is `op(x, number)`."""
    return next((x for x, c in operands_of(value, op) if is_close(c.scalar, number)), None)


def is_close(scalar: float | None, number: float) -> bool:
    """Equal but for the last bits of a float32, in which exporters differ."""
    return scalar is not None and math.isclose(scalar, number, rel_tol=5e-7)


def factors(value: Value, most: int = 5) -> tuple[float, list[Value]]:
    """A value as a number times a few other values, however the product is bracketed."""
    scale, rest, pending = 1.0, list[Value](), [value]
    while pending:
        x = pending.pop()
        if x.scalar is not None:
            scale *= x.scalar
        elif len(rest) + len(pending) >= most or (x is not value and len(x.users) > 1):
            rest.append(x)
        elif x.op is ew.multiply:
            pending += x.operands
        elif x.op is ew.divide and x.operands[1].scalar:
            scale /= x.operands[1].scalar
            pending.append(x.operands[0])
        else:
            rest.append(x)
    return scale, rest


def is_only_used_once(value: Value) -> bool:
    return len(value.users) == 1
