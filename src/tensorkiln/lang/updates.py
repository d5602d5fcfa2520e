"""Update definitions: scatters, histograms, scans and recursive filters."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import overload

from tensorkiln.core.errors import ModelError
from tensorkiln.kernel.tuples import tuple_of
from tensorkiln.lang.expr import Expr
from tensorkiln.lang.sources import Assignment, Formula, exactly, mark_as_read, read_at
from tensorkiln.lang.stages import Sizes, check_indices, checked_shape, name_reductions, sizes_of, variables_of
from tensorkiln.lang.tracing import Trace


@overload
def update(step: Callable[..., None], *, shape: Sizes | None = None) -> None: ...
@overload
def update(*, shape: Sizes | None = None) -> Callable[[Callable[..., None]], None]: ...
def update(
    step: Callable[..., None] | None = None, *, shape: Sizes | None = None
) -> Callable[[Callable[..., None]], None] | None:
    """Run `step(*index)` at each index in turn, the last fastest. It assigns one element of a stage."""
    if step is None:
        return partial(update, shape=shape)
    trace, name = Trace.current(), f"the update {getattr(step, '__name__', '')}"
    given = None if shape is None else checked_shape(shape, name)
    axes = variables_of(step, given, name)
    with trace.collecting_assignments() as assigned:
        step(*map(Expr, axes))
    if len(assigned) != 1:
        raise ModelError(f"{name} must assign one element, as in counts[x[i]] += 1, and it assigns {len(assigned)}")
    ((element, value),) = assigned
    stage, _ = read_at(element)
    assert isinstance(stage, Formula)
    if stage.is_read:
        raise ModelError(f"{name} comes too late: another stage or a reduction already reads {stage.name}")
    both = tuple_of(element, value)
    check_indices(both, axes, name)
    name_reductions(both, f"{stage.name}.update{len(stage.updates)}")
    mark_as_read(both, but=stage)
    stage.extents = exactly(stage.known_shape)
    stage.updates.append(Assignment(tuple(sizes_of(both, axes, given, name).items()), element, value))
    return None
