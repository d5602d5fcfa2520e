"""Bounds inference: users' formulas to stages of the kernel language, with every read shown to be in bounds.

An axis with a boundary condition behind it can be read anywhere, so it gets the range that its readers need, and is
renumbered from zero. What cannot be proved of the other axes becomes a requirement on the inputs' shapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.core.ranges import Range, range_of
from tensorkiln.core.symbolic import Size, Symbol, at_most, index, maximum, minimum
from tensorkiln.core.traversal import postorder
from tensorkiln.kernel.algorithm import Reduction, Stage, Tensor, axes_of, define, reads
from tensorkiln.kernel.expr import Expr, Lookup, Read, guard, substitute, transform, walk
from tensorkiln.kernel.updates import add_update
from tensorkiln.lang.sources import Argument, Assignment, Boundary, Extension, Fit, Formula, Outside, Source, read_at
from tensorkiln.lang.tracing import Trace


@dataclass(eq=False, kw_only=True)
class OutsideResult(Tensor):
    """To a kernel it is an argument, which a call before it fills."""

    arguments: tuple[Tensor | Size | float, ...]
    files: tuple[Path, ...]


def infer_bounds(outputs: Sequence[Source]) -> list[Stage]:
    order = list(postorder(outputs, _sources_of))
    needed: dict[Source, list[Range]] = {}
    for output in outputs:
        _need(needed, output, _whole(output), "the result")
    domains: dict[Source, list[Range]] = {}
    for source in reversed(order):
        extents = zip(source.extents, needed[source], strict=True)
        domains[source] = [used if size is None or fit == Fit.OPEN else (0, size - 1) for (size, fit), used in extents]
        for other, ranges in _ranges_read(source, domains[source]):
            _need(needed, other, ranges, source.name)
    builder = _Builder(domains)
    for source in order:
        builder.add(source)
    return [builder.whole(output) for output in outputs]


def _whole(source: Source) -> list[Range]:
    return [(0, size - 1) for size in source.known_shape]


def _sources_of(source: Source) -> list[Source]:
    match source:
        case Formula():
            found: Sequence[object] = [read.tensor for read in reads(*source.formulas) if read.tensor is not source]
        case Extension():
            found = [source.source]
        case Outside():
            found = source.arguments
        case _:
            found = []
    return [each for each in found if isinstance(each, Source)]


def _ranges_read(reader: Source, domain: Sequence[Range]) -> Iterator[tuple[Source, list[Range]]]:
    if not isinstance(reader, Formula):
        yield from ((source, _whole(source)) for source in _sources_of(reader))
        return
    ranges = dict(zip(reader.axes, domain, strict=True)) | {axis: (0, size - 1) for axis, size in reader.reduced}
    ranges |= {axis: (0, size - 1) for update in reader.updates for axis, size in update.indices}
    ranges |= {node.position: (0, node.position.high) for node in walk(*reader.formulas) if isinstance(node, Lookup)}
    for read in reads(*reader.formulas):
        assert isinstance(read.tensor, Source)
        yield read.tensor, [range_of(at, ranges) for at in read.indices]


def _need(needed: dict[Source, list[Range]], source: Source, ranges: list[Range], reader: str) -> None:
    for axis, ((size, fit), (low, high)) in enumerate(zip(source.extents, ranges, strict=True)):
        if size is not None and fit != Fit.OPEN:
            message = (
                f"{reader} reads axis {axis} of {source.name} from {low} to {high}, and its size is {size}; "
                "lang.extend gives a tensor a boundary condition"
            )
            Trace.current().require(low, message)
            Trace.current().require(size - 1 - high, message)
    before = needed.get(source, ranges)
    needed[source] = [(minimum(a, c), maximum(b, d)) for (a, b), (c, d) in zip(before, ranges, strict=True)]


class _Builder:
    def __init__(self, domains: dict[Source, list[Range]]) -> None:
        self._domains = domains
        self._stages: dict[Source, Stage] = {}
        self._names: set[str] = set()

    def add(self, source: Source) -> None:
        name, domain = _unused(source.name, self._names), self._domains[source]
        # An empty reader with a stride needs a range that ends before it starts. A whole size is already checked.
        spans = zip((high - low + 1 for low, high in domain), source.extents, strict=True)
        shape = [span if span == extent.size else maximum(span, 0) for span, extent in spans]
        if isinstance(source, Formula):
            self._stages[source] = self._formula(source, name, shape)
            for update in source.updates:
                self._update(self._stages[source], update)
            return
        axes = axes_of(shape)
        if isinstance(source, Extension):
            body = self._extended(source, [axis + low for axis, (low, _) in zip(axes, domain, strict=True)])
        elif isinstance(source, Argument):
            body = source.tensor[axes]  # A stage of its own, which a schedule may store as a copy.
        else:
            assert isinstance(source, Outside)
            arguments = tuple(self.whole(x) if isinstance(x, Source) else x for x in source.arguments)
            body = OutsideResult(source.function, source.dtype, source.shape, arguments=arguments, files=source.files)[
                axes
            ]
        self._stages[source] = define(name, axes, body)

    def whole(self, source: Source) -> Stage:
        """The stage over exactly the source's own shape."""
        stage = self._stages[source]
        if self._domains[source] == _whole(source):
            return stage
        axes = axes_of(dict(zip((axis.name for axis in stage.axes), source.known_shape, strict=True)))
        return define(_unused(f"{stage.name}.part", self._names), axes, self._read(source, axes))

    def _read(self, source: Source, indices: Sequence[Size]) -> Expr:
        return self._stages[source][[at - low for at, (low, _) in zip(indices, self._domains[source], strict=True)]]

    def _resolved(self, formula: Expr, positions: Mapping[Symbol, Size]) -> Expr:
        def resolve(node: Expr) -> Expr:
            is_source = isinstance(node, Read) and isinstance(node.tensor, Source)
            return self._read(node.tensor, node.indices) if is_source else node  # type: ignore[attr-defined]

        return transform(substitute(formula, positions), resolve)

    def _formula(self, formula: Formula, name: str, shape: Sequence[Size]) -> Stage:
        axes = _bounded(dict(zip(formula.axes, shape, strict=True)) | dict(formula.reduced))
        lows = {old: low for old, (low, _) in zip(formula.axes, self._domains[formula], strict=True)}
        body = self._resolved(formula.body, {old: new + lows.get(old, 0) for old, new in axes.items()})
        kept, reduced = [axes[old] for old in formula.axes], tuple(axes[old] for old, _ in formula.reduced)
        return define(name, kept, Reduction(formula.reducer, reduced, body) if formula.reducer else body)

    def _update(self, stage: Stage, update: Assignment) -> None:
        """An index is independent if each of its values reads and writes only its own slice of the stage."""
        axes = _bounded(dict(update.indices))
        element, value = (self._resolved(formula, axes) for formula in (update.element, update.value))
        place = read_at(element)

        def given(present: Expr) -> Expr:
            def is_element(node: Expr) -> bool:
                return isinstance(node, Read | Lookup) and read_at(node) == place

            return transform(value, lambda node: present if is_element(node) else node)

        add_update(stage, list(axes.values()), place[1], given)
        stage.updates[-1].independent = frozenset(filter(None, stage.updates[-1].slicing_axes))

    def _extended(self, extension: Extension, position: Sequence[Size]) -> Expr:
        source = extension.source
        along = list(zip(position, source.known_shape, strict=True))
        if extension.boundary == "constant":
            margins = [margin for at, size in along for margin in (at, size - 1 - at)]
            return guard(margins, self._read(source, position), extension.fill)
        for _, size in along:
            Trace.current().require(size - 1, f"{source.name} is empty, so it has no {extension.boundary} boundary")
        return self._read(source, [_folded(extension.boundary, at, size) for at, size in along])


def _bounded(sizes: Mapping[Symbol, Size]) -> dict[Symbol, Symbol]:
    """For each of a formula's indices, one with its range and the name that the user gave it."""
    given, taken = Trace.current().variables, set[str]()
    return {old: index(_unused(given[old], taken), size) for old, size in sizes.items()}


def _folded(boundary: Boundary, at: Size, size: Size) -> Size:
    if at_most(0, at) and at_most(at, size - 1):
        return at
    if boundary == "edge":
        return minimum(maximum(at, 0), size - 1)
    if boundary == "wrap":
        return at % size
    period = maximum(2 * size - 2, 1)
    return minimum(at % period, period - at % period)


def _unused(name: str, taken: set[str]) -> str:
    found = next(each for n in range(1, len(taken) + 2) if (each := name if n == 1 else f"{name}{n}") not in taken)
    taken.add(found)
    return found
