"""Resize, Upsample, which it replaced, and sampling on grids."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import F32
from tensorkiln.core.errors import ModelError, SymbolicSizeError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Shape
from tensorkiln.frontend.inputs import not_known
from tensorkiln.frontend.onnx.registry import Floats, Ints, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.analysis.measured import scalars_of
from tensorkiln.ops.composites.grid_sample import Border, affine_grid, grid_sample
from tensorkiln.ops.composites.resize import (
    Alignment,
    Interpolation,
    Rounding,
    Sampling,
    Stretch,
    resize,
    scaled_length,
)
from tensorkiln.ops.primitives.elementwise import cast
from tensorkiln.ops.primitives.primitive import normalize_axes
from tensorkiln.ops.primitives.reindex import move_axis

AspectPolicy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
Mode: TypeAlias = Literal["nearest", "linear", "bilinear"]


@translates("Upsample")
def upsample_by_attribute(x: Value, *, scales: Floats, mode: Mode = "nearest") -> Value:
    return upsample(x, x.graph.constant(scales, F32), mode=mode)


@translates("Upsample", 9)
@translates("Resize", 10)
def upsample(x: Value, scales: Value, *, mode: Mode = "nearest") -> Value:
    if len(factors := _factors(scales)) != x.rank:
        raise ModelError(f"{x.type} needs {x.rank} scales, not {len(factors)}")
    stretches = [Stretch(axis, scaled_length(x, axis, scale), scale) for axis, scale in enumerate(factors)]
    # These versions do not say how to round. This is what ONNX Runtime does.
    return resize(x, stretches, Sampling("nearest" if mode == "nearest" else "linear", "asymmetric", None))


def _factors(scales: Value | None) -> list[Value | float]:
    return [x if x.scalar is None else x.scalar for x in scalars_of(cast(scales, F32))] if scales else []


@translates("Resize", 11, "Only nearest for integers. Aspect-ratio policies need fixed sizes.")
def resize_(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Shape = (),
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Alignment = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
    mode: Interpolation = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    chosen = range(x.rank) if axes is None else normalize_axes(axes, x.rank)
    given = _factors(scales)
    if sorted((len(given), len(sizes))) != [0, len(chosen)]:
        raise ModelError(f"it needs either {len(chosen)} scales or {len(chosen)} sizes")
    factors: Sequence[Value | float | None] = given or (None,) * len(chosen)
    if given:
        sizes = tuple(scaled_length(x, axis, scale) for axis, scale in zip(chosen, given, strict=True))
    elif keep_aspect_ratio_policy != "stretch":
        scale, sizes = _keeping_aspect(tuple(x.shape[axis] for axis in chosen), sizes, keep_aspect_ratio_policy)
        factors = (scale,) * len(chosen)
    regions = [(0.0, 1.0)] * len(chosen)
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        if roi.data is None:
            raise not_known("roi", roi)
        regions = [(start, end) for start, end in roi.data.reshape(2, len(chosen)).T.tolist()]
    sampling = Sampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        antialias,
        exclude_outside,
        extrapolation_value,
    )
    return resize(x, list(map(Stretch, chosen, sizes, factors, regions)), sampling)


def _keeping_aspect(old: Shape, new: Shape, policy: AspectPolicy) -> tuple[float, Shape]:
    if not is_static(old + new):
        raise SymbolicSizeError(f"the policy {policy!r} needs fixed sizes; fix them with shapes=")
    ratios = [after / before for before, after in zip(static_shape(old), static_shape(new), strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return scale, tuple(int(np.floor(scale * size + 0.5)) for size in static_shape(old))


@translates("GridSample", 16)
def sample_grid(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Border = "zeros",
) -> Value:
    interpolation: Interpolation = "nearest" if mode == "nearest" else "linear" if "linear" in mode else "cubic"
    return move_axis(grid_sample(move_axis(x, 1, -1), grid, interpolation, padding_mode, align_corners), -1, 1)


@translates("AffineGrid", 20)
def make_affine_grid(theta: Value, size: Shape, *, align_corners: bool = False) -> Value:
    if len(size) not in (4, 5):
        raise ModelError(f"the size must be that of a batch of images or volumes, not {list(size)}")
    return affine_grid(theta, size[0], size[2:], align_corners)
