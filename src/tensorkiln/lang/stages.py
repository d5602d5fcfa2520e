"""Stages and boundary conditions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, get_args, overload

from numpy.typing import DTypeLike

from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, Symbol, symbols_of
from tensorkiln.kernel import expr as ir
from tensorkiln.kernel.algorithm import reads
from tensorkiln.lang.expr import Expr, Operand, native_type, size_of, values
from tensorkiln.lang.extents import infer_extents
from tensorkiln.lang.sources import Boundary, Extension, Extent, Fit, Formula, exactly, mark_as_read
from tensorkiln.lang.tensor import Tensor, source_of
from tensorkiln.lang.tracing import Trace

Sizes: TypeAlias = Sequence[int | Expr]
Element: TypeAlias = Callable[..., Operand]


@overload
def stage(
    formula: Element, *, shape: Sizes | None = None, name: str | None = None, dtype: DTypeLike | None = None
) -> Tensor: ...
@overload
def stage(
    *, shape: Sizes | None = None, name: str | None = None, dtype: DTypeLike | None = None
) -> Callable[[Element], Tensor]: ...
def stage(
    formula: Element | None = None,
    *,
    shape: Sizes | None = None,
    name: str | None = None,
    dtype: DTypeLike | None = None,
) -> Tensor | Callable[[Element], Tensor]:
    """The tensor whose element at each index is `formula(*index)`. Schedules know it by the function's name."""
    if formula is None:
        return partial(stage, shape=shape, name=name, dtype=dtype)
    own_name = getattr(formula, "__name__", "")
    name = name or (own_name if own_name.isidentifier() else "stage")
    sizes = None if shape is None else checked_shape(shape, name)
    axes = variables_of(formula, sizes, name)
    (body,) = values(formula(*map(Expr, axes)))
    body = body if dtype is None else body.cast(native_type(dtype))
    check_indices(body, axes, name)
    name_reductions(body, name)
    mark_as_read(body)
    if sizes is None:
        inferred = infer_extents(body, axes, {}).values()
        extents = tuple(Extent(size, fit if fit == Fit.OPEN else Fit.EXACT) for size, fit in inferred)
    else:
        extents = exactly(sizes)
    return Tensor(Formula(name, body.dtype, axes, extents=extents, axes=axes, body=body))


def extend(tensor: Tensor, mode: Boundary = "constant", value: float = 0) -> Tensor:
    """A tensor that can be read at any index. The modes mean what they do in `numpy.pad`."""
    source = source_of(tensor, "what is extended")
    if mode not in get_args(Boundary):
        raise ModelError(f"the mode of extend must be one of {', '.join(get_args(Boundary))}, not {mode!r}")
    fill = values(Expr(ir.constant(source.dtype, 0)), value)[1].cast(source.dtype)
    if not isinstance(value, int | float) or not isinstance(fill, ir.Constant):
        raise ModelError(f"{source.name} holds {source.dtype.value}, so it cannot be extended with {value!r}")
    extents = tuple(Extent(size, Fit.OPEN) for size in source.known_shape)
    name, source.is_read = f"{source.name}.extended", True
    return Tensor(Extension(name, source.dtype, source.shape, extents=extents, source=source, boundary=mode, fill=fill))


def checked_shape(shape: Sizes, name: str) -> Shape:
    trace = Trace.current()
    if not isinstance(shape, Sequence):
        raise ModelError(f"the shape of {name} must be a tuple, not {shape!r}")
    sizes = []
    for given in shape:
        size = size_of(given)
        if size is None or not symbols_of(size).isdisjoint(trace.variables):
            raise ModelError(f"the shape of {name} must be made from whole numbers and the inputs' sizes")
        trace.require(size, f"the shape of {name} has the negative size {size}")
        sizes.append(size)
    return tuple(sizes)


def variables_of(formula: Callable[..., object], sizes: Shape | None, name: str) -> tuple[Symbol, ...]:
    """One for each parameter that has no default. `*i` stands for `i0`, `i1` and so on, as many as the shape has."""
    if not callable(formula):
        raise ModelError(f"{name} needs a function of its indices, such as lambda i: x[i], but got {formula!r}")
    names: list[str] = []
    parameters = [each for each in inspect.signature(formula).parameters.values() if each.default is each.empty]
    for parameter in parameters:
        if parameter.kind != parameter.VAR_POSITIONAL:
            names.append(parameter.name)
        elif sizes is None:
            raise ModelError(f"{name} takes *{parameter.name}, so it needs a shape=")
        else:
            names += [f"{parameter.name}{number}" for number in range(len(sizes) - len(names))]
    if sizes is not None and len(sizes) != len(names):
        raise ModelError(f"{name} has {len(names)} indices and a shape of {len(sizes)} axes")
    return tuple(map(Trace.current().variable, names))


def sizes_of(body: ir.Expr, axes: Sequence[Symbol], given: Shape | None, name: str) -> dict[Symbol, Size]:
    """How far each index of a reduction or an update runs."""
    extents = infer_extents(body, axes, {}) if given is None else dict(zip(axes, exactly(given), strict=True))
    if unknown := [Trace.current().variables[axis] for axis in axes if extents[axis].size is None]:
        raise ModelError(f"no read tells the range of {unknown[0]} in {name}; give it a shape, as in shape=(3,)")
    return {axis: size for axis, (size, _) in extents.items() if size is not None}


def check_indices(body: ir.Expr, axes: Sequence[Symbol], name: str) -> None:
    if strays := [given for axis, given in Trace.current().variables.items() if axis in body.symbols - set(axes)]:
        raise ModelError(f"{name} uses the index {strays[0]} of another formula")


def name_reductions(body: ir.Expr, owner: str) -> None:
    for read in reads(body):
        if isinstance(total := read.tensor, Formula) and total.reducer and "." not in total.name:
            total.name = f"{owner}.{total.name}"
            name_reductions(total.body, total.name)
