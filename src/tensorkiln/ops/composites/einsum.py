"""Einstein summation, as matrix products of the operands from left to right."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, product
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.shaping import squeeze
from tensorkiln.ops.primitives.elementwise import multiply
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_shapes, broadcast_to, reindex, reshape, transpose

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True)
class _Labelled:
    value: Value
    labels: Sequence[str]

    def sizes(self, labels: Sequence[str]) -> tuple[Size, ...]:
        """An axis that it lacks has size 1."""
        return tuple(self.value.shape[self.labels.index(name)] if name in self.labels else 1 for name in labels)

    def ordered(self, labels: Sequence[str]) -> Value:
        order = [self.labels.index(name) for name in labels if name in self.labels]
        return reshape(transpose(self.value, order), self.sizes(labels))


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ModelError(f"{equation!r} has {len(terms)} terms for {len(operands)} operands")
    inputs = [_labels(term, x.rank - len(term.replace("...", ""))) for term, x in zip(terms, operands, strict=True)]
    everything = [name for labels in inputs for name in labels]
    implicit = "..." + "".join(sorted(name for name in everything if name.isalpha() and everything.count(name) == 1))
    output = _labels(right if arrow else implicit, len({name for name in everything if not name.isalpha()}))
    fits = all(len(labels) == x.rank for labels, x in zip(inputs, operands, strict=True))
    if not fits or len(set(output).intersection(everything)) < len(output):
        raise ModelError(f"{equation!r} does not fit {', '.join(str(x.type) for x in operands)}")

    result, *rest = map(_diagonal, operands, inputs)
    for done, operand in enumerate(rest, 1):
        result = _contract(result, operand, {*output, *(name for later in rest[done:] for name in later.labels)})
    return _sum_except(result, output).ordered(output)


def _labels(term: str, hidden: int) -> list[str]:
    """The axes under an ellipsis are numbered from its end, which is how they broadcast."""
    if not (parts := _TERM.fullmatch(term)):
        raise ModelError(f"{term!r} is not a term of an Einstein summation")
    return [*parts[1], *map(str, range(-hidden if parts[2] else 0, 0)), *parts[3]]


def _diagonal(x: Value, labels: Sequence[str]) -> _Labelled:
    sizes: dict[str, Size] = {}
    for name, size in zip(labels, x.shape, strict=True):
        x.graph.require_equal(sizes.setdefault(name, size), size, f"the axes {name!r} of {x.type} must have one size")
    distinct = list(sizes)
    if len(distinct) < len(labels):
        x = reindex(x, list(sizes.values()), lambda *i: [i[distinct.index(name)] for name in labels])
    return _Labelled(x, distinct)


def _sum_except(x: _Labelled, kept: Collection[str]) -> _Labelled:
    axes = [axis for axis, name in enumerate(x.labels) if name not in kept]
    return _Labelled(squeeze(reduce(Reducer.SUM, x.value, axes), axes), [name for name in x.labels if name in kept])


def _contract(a: _Labelled, b: _Labelled, kept: Collection[str]) -> _Labelled:
    a, b = _sum_except(a, {*kept, *b.labels}), _sum_except(b, {*kept, *a.labels})
    batch = [name for name in a.labels if name in b.labels and name in kept]
    summed = [name for name in a.labels if name not in kept]
    rows, columns = ([name for name in x.labels if name not in other.labels] for x, other in ((a, b), (b, a)))
    labels = batch + rows + columns
    if not summed:
        return _Labelled(multiply(a.ordered(labels), b.ordered(labels)), labels)
    depth = broadcast_shapes(a.value.graph, a.sizes(summed), b.sizes(summed))
    left = broadcast_to(a.ordered(batch + rows + summed), depth)
    right = broadcast_to(b.ordered(batch + summed + columns), depth + b.sizes(columns))
    result = matmul(
        reshape(left, (*a.sizes(batch), product(a.sizes(rows)), product(depth))),
        reshape(right, (*b.sizes(batch), product(depth), product(b.sizes(columns)))),
    )
    return _Labelled(reshape(result, result.shape[:-2] + a.sizes(rows) + b.sizes(columns)), labels)
