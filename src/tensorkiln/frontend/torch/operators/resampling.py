"""Interpolation and grid sampling."""

from collections.abc import Sequence
from functools import partial

from tensorkiln.core.symbolic import Size
from tensorkiln.frontend.torch.registry import Sizes, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grid_sample import Border, grid_sample
from tensorkiln.ops.composites.resize import Alignment, Interpolation, Sampling, Stretch, resize, scaled_length
from tensorkiln.ops.primitives.reindex import move_axis

_INTERPOLATIONS: tuple[Interpolation, ...] = ("linear", "nearest", "cubic")
_BORDERS: tuple[Border, ...] = ("zeros", "border", "reflection")


def _scaled(x: Value, axis: int, scale: float) -> Size:
    length = x.shape[axis]
    return int(length * scale) if isinstance(length, int) else scaled_length(x, axis, scale)


def _resized(sampling: Sampling, x: Value, sizes: Sizes | None, scales: Sequence[float] | None) -> Value:
    if sizes:
        return resize(x, [Stretch(axis, size) for axis, size in enumerate(sizes, 2)], sampling)
    stretches = [Stretch(axis, _scaled(x, axis, scale), scale) for axis, scale in enumerate(scales or (), 2)]
    return resize(x, stretches, sampling)


def interpolate(
    interpolation: Interpolation,
    x: Value,
    sizes: Sizes | None,
    align_corners: bool,
    scales: Sequence[float] | None,
    antialias: bool = False,
) -> Value:
    alignment: Alignment = "align_corners" if align_corners else "half_pixel"
    # With antialiasing, PyTorch follows Pillow in its cubic and at the edges.
    sampling = Sampling(interpolation, alignment, "floor", -0.5 if antialias else -0.75, antialias, antialias)
    return _resized(sampling, x, sizes, scales)


for _count in (1, 2, 3):
    translates(f"upsample_nearest{_count}d.vec")(partial(_resized, Sampling("nearest", "asymmetric")))
    translates(f"_upsample_nearest_exact{_count}d.vec")(partial(_resized, Sampling("nearest", "tf_half_pixel_for_nn")))
translates("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")(
    partial(interpolate, "linear")
)
translates("upsample_bicubic2d.vec")(partial(interpolate, "cubic"))
translates("_upsample_bilinear2d_aa.vec")(partial(interpolate, "linear", antialias=True))
translates("_upsample_bicubic2d_aa.vec")(partial(interpolate, "cubic", antialias=True))


@translates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def sample_grid(x: Value, grid: Value, mode: int, border: int, align_corners: bool) -> Value:
    sampled = grid_sample(move_axis(x, 1, -1), grid, _INTERPOLATIONS[mode], _BORDERS[border], align_corners)
    return move_axis(sampled, -1, 1)
