"""A stage such as a pad or a concatenation, cut into boxes in which its guards are decided."""

from collections.abc import Iterator, Sequence

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Size, Symbol, symbols_of
from tensorkiln.kernel.expr import Expr, Guard, transform, walk
from tensorkiln.kernel.spans import Region, Span


def boxes(axes: Sequence[Symbol], region: Region, body: Expr) -> Iterator[tuple[Region, Expr]]:
    """Boxes that tile the region, each with the body that holds in it. Any of them may be empty."""
    if isinstance(body, Guard):
        crossed = [axis for axis in axes if axis in symbols_of(body.margin)]
        if len(crossed) == 1 and _cuts(body, crossed[0]):
            place = axes.index(crossed[0])
            for span, holds in _sides(body.margin, crossed[0], region[place]):
                side = body.inside if holds else body.outside
                yield from boxes(axes, (*region[:place], span, *region[place + 1 :]), side)
            return
    yield region, body


def segments(axis: Symbol, span: Span, value: Expr) -> Iterator[tuple[Span, Expr]]:
    """The same along one axis, for guards at any depth in a value."""
    guards = [node for node in walk(value) if isinstance(node, Guard) and _cuts(node, axis)]
    # A margin may depend on a position that is looked up inside the value.
    if margins := [node.margin for node in guards if symbols_of(node.margin) <= value.symbols]:
        for part, holds in _sides(margins[-1], axis, span):
            yield from segments(axis, part, _decided(value, margins[-1], holds))
    else:
        yield span, value


def _cuts(guard: Guard, axis: Symbol) -> bool:
    return stride_along(guard.margin, axis) in (1, -1)


def _sides(margin: Size, axis: Symbol, span: Span) -> list[tuple[Span, bool]]:
    """The parts of a span before and after the margin changes its sign, and whether it holds in each."""
    rises = stride_along(margin, axis) == 1
    cut = axis - margin if rises else axis + margin + 1
    sides = (span.clipped(stop=cut), not rises), (span.clipped(start=cut), rises)
    return [(part, holds) for part, holds in sides if part.extent != 0]


def _decided(value: Expr, margin: Size, holds: bool) -> Expr:
    def side(node: Expr) -> Expr:
        return (node.inside if holds else node.outside) if isinstance(node, Guard) and node.margin is margin else node

    return transform(value, side)
