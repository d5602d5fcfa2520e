"""The parallel form of an associative update, as Halide's `rfactor` makes it.

An update such as a histogram's only adds to the element that it assigns. Its outermost axis is cut into strips, each
of which adds into a copy of its own, and the copies are then combined. The strips do not depend on the threads.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.core.symbolic import Size, Substitution, ceil_div, index
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, define, extent_of, greater, lesser, reads
from tensorkiln.kernel.expr import Expr, Index, substitute, walk
from tensorkiln.kernel.updates import Update, add_update

_FORMS: dict[Reducer, Callable[[Expr, Expr], Expr]] = {
    Reducer.SUM: Expr.__add__,
    Reducer.PRODUCT: Expr.__mul__,
    Reducer.MAX: greater,
    Reducer.MIN: lesser,
}


def as_reduction(update: Update) -> tuple[Reducer, Expr] | None:
    """How the update combines a term with the element, and the term, if neither that nor its place reads the stage."""

    def reads_stage(formula: Expr) -> bool:
        return any(read.tensor is update.owner for read in reads(formula))

    if any(each.is_condition or reads_stage(each.value) for each in update.decisions):
        return None
    present = update.owner[update.target]
    near = [node for each in walk(update.body) if present in each.children for node in each.children]
    for term in (node for node in near if node.dtype == present.dtype and not reads_stage(node)):
        for reducer, form in _FORMS.items():
            if any(update.body is form(*pair) for pair in ((present, term), (term, present))):
                return reducer, term
    return None


def factored(stage: Stage, strips: int) -> Stage:
    """A stage whose one update is a reduction, as a plain stage over the strips' copies."""
    (update,) = stage.updates
    reduction = as_reduction(update)
    assert reduction
    (reducer, term), (outer, *inner) = reduction, update.axes
    height = ceil_div(extent_of(outer), strips)
    strip, row = index(f"{stage.name}.strip", strips), index(f"{outer.name}.in_strip", height)
    moved = {outer: strip * height + row}
    copies = define(f"{stage.name}.strips", (strip, *stage.axes), reducer.identity(stage.dtype))
    from_data: dict[Size, Expr] = {each.variable: substitute(each.value, moved) for each in update.decisions}
    add_update(
        copies,
        (strip, row, *inner),
        [strip, *(from_data.get(at, Substitution(moved)(at)) for at in update.target)],
        lambda present: reducer.combine(present, substitute(term, moved)),
        independent={strip},
        conditions={row: Index(moved[outer]) < Index(extent_of(outer))},
    )
    total = define(f"{stage.name}.merged", stage.axes, Reduction(reducer, (strip,), copies[strip, *stage.axes]))
    return define(stage.name, stage.axes, _FORMS[reducer](stage.body, total[stage.axes]))
