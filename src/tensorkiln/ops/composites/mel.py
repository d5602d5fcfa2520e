"""The mel filter bank."""

from tensorkiln.core.dtypes import F64, DType
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import reshape, slice_axis


def mel_filters(
    bands: Size, dft_length: Size, sample_rate: Value, lowest: Value, highest: Value, dtype: DType
) -> Value:
    """`[dft_length // 2 + 1, bands]`: triangles with corners evenly spaced in mels, rounded down."""
    graph = sample_rate.graph
    sample_rate, lowest, highest = (reshape(ew.cast(x, F64), ()) for x in (sample_rate, lowest, highest))
    # A mel is a multiple of log(700 + hertz), plus a constant.
    base, top = ew.add(lowest, 700), ew.add(highest, 700)
    shares = ew.divide(ew.cast(positions(graph, bands + 2), F64), ew.cast(graph.sizes(bands + 2), F64))
    hertz = ew.subtract(ew.multiply(base, ew.power(ew.divide(top, base), shares)), 700)
    corners = ew.floor(ew.divide(ew.multiply(hertz, ew.cast(graph.sizes(dft_length + 1), F64)), sample_rate))
    corners = ew.cast(corners, dtype)
    left, peak, right = (slice_axis(corners, 0, start, bands) for start in range(3))
    at = ew.cast(positions(graph, dft_length // 2 + 1, 0, 2), dtype)
    foot = ew.where(ew.less(at, peak), left, right)
    return ew.where(
        ew.equal(at, peak), 1, ew.maximum(ew.divide(ew.subtract(at, foot), _nonzero_span(at, peak, foot)), 0)
    )


def _nonzero_span(at: Value, peak: Value, foot: Value) -> Value:
    """From the foot of a triangle to its peak. An upright side gets a slope, so that what is beyond it is negative."""
    return ew.where(ew.equal(peak, foot), ew.subtract(peak, at), ew.subtract(peak, foot))
