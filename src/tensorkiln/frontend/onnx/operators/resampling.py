"""Resize, Upsample, which it replaced, and GridSample."""

from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Shape
from tensorkiln.frontend.onnx.arguments import not_known
from tensorkiln.frontend.onnx.registry import Floats, Ints, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.grid_sample import Border, grid_sample
from tensorkiln.ops.primitive import normalize_axes
from tensorkiln.ops.reindex import move_axis
from tensorkiln.ops.resize import Alignment, Interpolation, Rounding, Sampling, Stretch, resize, scaled_length

AspectPolicy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]


@translates("Upsample")
@translates("Resize", 10)
def upsample(x: Value, scales: Floats, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> Value:
    if len(scales) != x.rank:
        raise ModelError(f"{x.type} needs {x.rank} scales, not {len(scales)}")
    for axis, scale in enumerate(scales):
        # These versions do not say how to round. This is what ONNX Runtime does.
        sampling = Sampling(
            "nearest" if mode == "nearest" else "linear", "asymmetric", "ceil" if scale < 1 else "floor"
        )
        x = resize(x, [Stretch(axis, scaled_length(x, axis, scale), scale)], sampling)
    return x


@translates("Resize", 11, "Only nearest for integers. Aspect-ratio policies need fixed sizes.")
def resize_(
    x: Value,
    roi: Value | None = None,
    scales: Floats = (),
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
    if sorted((len(scales), len(sizes))) != [0, len(chosen)]:
        raise ModelError(f"it needs either {len(chosen)} scales or {len(chosen)} sizes")
    factors: tuple[float | None, ...] = scales or (None,) * len(chosen)
    if scales:
        sizes = tuple(scaled_length(x, axis, scale) for axis, scale in zip(chosen, scales, strict=True))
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
        raise UnsupportedError(f"the policy {policy!r} needs fixed sizes; fix them with shapes=")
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
