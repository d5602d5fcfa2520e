"""Whole algorithms: a changed copy of one, and a hash that tells two apart."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from tensorkiln.kernel.algorithm import Stage, Tensor, tensors_behind
from tensorkiln.kernel.expr import Constant, Expr, Lookup, Operation, Read, transform, walk
from tensorkiln.kernel.tuples import Part


def copied(
    output: Stage,
    arguments: Mapping[Tensor, Tensor],
    change: Callable[[Expr], Expr] = lambda formula: formula,
    wrap: Callable[[Stage, Stage], Stage] = lambda original, copy: copy,
) -> Stage:
    """The algorithm on other arguments, with each formula changed. Readers get what `wrap` makes of a stage's copy."""
    copies = dict(arguments)

    def redirect(node: Expr) -> Expr:
        return copies[node.tensor][node.indices] if isinstance(node, Read) and node.tensor in copies else node

    def rewritten(formula: Expr) -> Expr:
        return transform(change(formula), redirect)

    for stage in tensors_behind(output):
        if isinstance(stage, Stage):
            copies[stage] = copy = replace(stage, body=rewritten(stage.body), updates=[])
            for update in stage.updates:
                decisions = tuple(replace(each, value=rewritten(each.value)) for each in update.decisions)
                copy.updates.append(replace(update, owner=copy, body=rewritten(update.body), decisions=decisions))
            copies[stage] = copy = wrap(stage, copy)
    return copy


def digest(output: Stage) -> str:
    """Equal for two algorithms, in any process, only if they are the same."""
    tensors = tensors_behind(output)
    numbers: dict[Tensor | Expr, int] = {tensor: number for number, tensor in enumerate(tensors)}
    description: list[object] = [(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]
    for stage in (part for each in tensors if isinstance(each, Stage) for part in (each, *each.updates)):
        for node in walk(*stage.formulas, enter=lambda node: node not in numbers):
            if node not in numbers:
                numbers[node] = len(numbers)
                children = [numbers[child] for child in node.children]
                description.append((type(node).__name__, node.dtype, node.sizes, children, _detail(node, numbers)))
        loops = [(axis, axis.high) for axis in stage.axes + stage.reduced]
        description.append((loops, stage.reducer, getattr(stage, "target", ()), [numbers[f] for f in stage.formulas]))
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:24]


def _detail(node: Expr, numbers: Mapping[Tensor | Expr, int]) -> object:
    match node:
        case Constant():
            return node.value
        case Operation():
            return node.opcode
        case Read():
            return numbers[node.tensor]
        case Part():
            return node.number
        case Lookup():
            return node.position, node.position.high
    return None
