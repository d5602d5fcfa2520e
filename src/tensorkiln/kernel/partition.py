"""A stage such as a pad or a concatenation, cut into boxes in which its guards are decided."""

from collections.abc import Iterator, Sequence

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Symbol, symbols_of
from tensorkiln.kernel.expr import Expr, Guard
from tensorkiln.kernel.spans import Region


def boxes(axes: Sequence[Symbol], region: Region, body: Expr) -> Iterator[tuple[Region, Expr]]:
    """Boxes that tile the region, each with the body that holds in it. Any of them may be empty."""
    if isinstance(body, Guard):
        crossed = [axis for axis in axes if axis in symbols_of(body.margin)]
        if len(crossed) == 1 and (slope := stride_along(body.margin, crossed[0])) in (1, -1):
            place, rises = axes.index(crossed[0]), slope == 1
            cut = crossed[0] - body.margin if rises else crossed[0] + body.margin + 1
            spans = region[place].clipped(stop=cut), region[place].clipped(start=cut)
            sides = (body.outside, body.inside) if rises else (body.inside, body.outside)
            for span, side in zip(spans, sides, strict=True):
                if span.extent != 0:
                    yield from boxes(axes, (*region[:place], span, *region[place + 1 :]), side)
            return
    yield region, body
