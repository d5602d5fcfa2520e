"""Reverse-mode differentiation of an algorithm.

A read's share of a gradient belongs at the index that was read. Where that index can be solved for the reader's
own, the share is gathered, which is a formula like any other. Where it cannot, an update scatters it.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Size, Substitution, Symbol, index, maximum, minimum, symbols_of, typical
from tensorkiln.kernel.algorithm import (
    Reducer,
    Reduction,
    Stage,
    Tensor,
    TupleReducer,
    axes_of,
    define,
    extent_of,
    tensors_behind,
)
from tensorkiln.kernel.expr import (
    Expr,
    Guard,
    Lookup,
    Opcode,
    Operation,
    Read,
    constant,
    equal,
    guard,
    select,
    substitute,
    walk,
)
from tensorkiln.kernel.updates import add_update
from tensorkiln.lang.bounds import OutsideResult
from tensorkiln.lang.calls import Call
from tensorkiln.lang.sources import read_at
from tensorkiln.ops.primitives.reduce import Peak


class _Share(NamedTuple):
    """At each value of `axes`, `amount` is added to the gradient at `target`."""

    axes: tuple[Symbol, ...]
    target: Sequence[Size | Expr]
    amount: Expr


def derive(seeds: Sequence[tuple[Stage, Tensor]], wanted: Tensor) -> Stage:
    """The gradient for an argument, given each output with the gradient for it."""
    order = tensors_behind(*(output for output, _ in seeds))
    depends = {wanted}
    for tensor in order:
        if isinstance(tensor, OutsideResult):
            raise UnsupportedError(f"the C function {tensor.name} has no derivative; give one with with_backward")
        if not isinstance(tensor, Stage) or depends.isdisjoint(tensor.sources) or isinstance(tensor.reducer, Peak):
            continue
        if isinstance(tensor.reducer, TupleReducer) and any(x.dtype.is_float for x in tensor.reducer.identities):
            raise UnsupportedError(f"{tensor.name} has no derivative; give one with with_backward")
        if tensor.dtype.is_float:
            depends.add(tensor)
    shares: dict[Tensor, list[_Share]] = {tensor: [] for tensor in (*order, wanted)}
    for output, seed in seeds:
        shares[output].append(_Share(output.axes, output.axes, seed[output.axes].cast(output.dtype)))
    for stage in reversed(order):
        if isinstance(stage, Stage) and stage in depends and shares[stage]:
            if stage.updates:
                raise UnsupportedError(f"{stage.name} has updates, so no derivative; give one with with_backward")
            upstream = _of_term(stage, _summed(stage, shares[stage]))
            for site in _sites(stage.body):
                source, target = read_at(site)
                if source in depends and (slope := _slope(stage.body, site)) is not None:
                    amount = _times(upstream, slope).cast(source.dtype)
                    shares[source].append(_Share(stage.axes + stage.reduced, target, amount))
    return _summed(wanted, shares[wanted])


def _of_term(stage: Stage, gradient: Stage) -> Expr:
    """The gradient for the stage's body. Terms that tie for an extreme share it evenly, as in `torch.amax`."""
    if stage.reducer in (None, Reducer.SUM):
        return gradient[stage.axes]
    wins = equal(stage.body, stage[stage.axes])
    ties = define(f"{stage.name}.ties", stage.axes, Reduction(Reducer.SUM, stage.reduced, wins.cast(stage.dtype)))
    each = define(f"{stage.name}.share", stage.axes, gradient[stage.axes] / ties[stage.axes])
    return select(wins, each[stage.axes], 0)


def _sites(body: Expr) -> list[Expr]:
    """The reads, each with the lookups around it."""
    nodes = walk(body, enter=lambda node: not isinstance(node, Lookup))
    return [node for node in nodes if isinstance(node, Read | Lookup)]


def _times(a: Expr, b: Expr) -> Expr:
    one = constant(a.dtype, 1)
    return b if a is one else a if b is one else a * b


def _slope(body: Expr, site: Expr) -> Expr | None:
    """The derivative along one read, or None for zero. Forward mode keeps each part under the guards of its own."""
    slopes = {site: constant(site.dtype, 1)} if site.dtype.is_float else dict[Expr, Expr]()
    for node in walk(body, enter=lambda node: not isinstance(node, Lookup)):
        if isinstance(node, Lookup) or not node.dtype.is_float or slopes.keys().isdisjoint(node.children):
            continue
        if (slope := _chained(node, slopes)) is not None:
            slopes[node] = slope  # type: ignore[assignment]
    return slopes.get(body)


def _chained(node: Expr, slopes: Mapping[Expr, Expr]) -> Expr | None:
    zero, one = constant(node.dtype, 0), constant(node.dtype, 1)
    match node:
        case Guard():
            return guard([node.margin], slopes.get(node.inside, zero), slopes.get(node.outside, zero))
        case Operation(opcode=Opcode.SELECT, operands=(condition, yes, no)):
            return select(condition, slopes.get(yes, zero), slopes.get(no, zero))
        case Operation(opcode=Opcode.CAST, operands=(x,)):
            return slopes[x].cast(node.dtype)
        case Operation(opcode=Opcode.ADD):
            partials: Sequence[Expr | None] = [one, one]
        case Operation(opcode=Opcode.SUB | Opcode.NEG):
            partials = [one, constant(node.dtype, -1)][-len(node.children) :]
        case Operation(opcode=Opcode.MUL, operands=(a, b)):
            partials = [b, a]
        case Operation(opcode=Opcode.DIV, operands=(_, b)):
            partials = [1 / b, -node / b]
        case Call():
            partials = node.function.slopes(node, *node.operands)
        case _:
            raise AssertionError(f"no formula holds {node}")
    pairs = zip(partials, node.children, strict=True)
    terms = [_times(partial, slopes[x]) for partial, x in pairs if partial is not None and x in slopes]
    return reduce(operator.add, terms) if terms else None


def _summed(tensor: Tensor, shares: Sequence[_Share]) -> Stage:
    match shares:
        case [_Share(axes, target, Read(tensor=Stage() as whole, indices=at))] if whole.shape == tensor.shape:
            if tuple(target) == at == axes and tuple(map(extent_of, axes)) == whole.shape:
                return whole  # A copy of a gradient that was scattered would be a pass of its own.
    name, axes = f"{tensor.name}.gradient", axes_of(tensor.shape, "at.")
    gathered = [_gathered(f"{name}.{number}", axes, share) for number, share in enumerate(shares)]
    terms = [term for term in gathered if term is not None]
    gradient = define(name, axes, reduce(operator.add, terms) if terms else constant(tensor.dtype, 0))
    for share, term in zip(shares, gathered, strict=True):
        if term is None:
            _scatter(gradient, share)
    return gradient


def _gathered(name: str, axes: tuple[Symbol, ...], share: _Share) -> Expr | None:
    """The sum of the amounts whose target is at `axes`, if each index can be solved for one of the share's axes."""
    renamed = {axis: index(f"from.{number}", extent_of(axis)) for number, axis in enumerate(share.axes)}
    values: dict[Symbol, Size] = dict(renamed.items())
    free, margins = list(renamed.values()), list[Size]()
    for position, target in zip(axes, share.target, strict=True):
        if isinstance(target, Expr):
            return None
        at = Substitution(values)(target)
        steps = {axis: step for axis in free if (step := stride_along(at, axis)) in (1, -1)}
        if steps:
            solved = max(steps, key=lambda axis: typical(axis.high))
            solution = Substitution({solved: solved + (position - at) * (steps[solved] or 1)})
            values = {axis: solution(value) for axis, value in values.items()}
            margins = [solution(margin) for margin in (*margins, solved, solved.high - solved)]
            free.remove(solved)
        elif symbols_of(at).isdisjoint(free):
            margins += [position - at, at - position]
        else:
            return None
    term = guard(margins, substitute(share.amount, values), 0)
    return define(name, axes, Reduction(Reducer.SUM, tuple(free), term))[axes] if free else term


def _scatter(gradient: Stage, share: _Share) -> None:
    # A read under a guard may point outside its tensor where the guard fails. The amount is zero there.
    target = [
        at if isinstance(at, Expr) else minimum(maximum(at, 0), size - 1)
        for at, size in zip(share.target, gradient.shape, strict=True)
    ]
    independent = [axis for axis in share.axes if any(at is axis for at in target)]
    add_update(gradient, share.axes, target, lambda present: present + share.amount, independent)
