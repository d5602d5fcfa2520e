"""Image pipelines with no schedule, beside Halide with one written for each: `python benchmarks/stencils.py [NAME...]`.

One thread, 2560 x 1920, direct calls. Needs halide and scikit-image.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial, reduce
from statistics import median
from typing import Any

import halide as hl
import numpy as np
import skimage.data
from turns import rounds_of

from tensorkiln import lang

HEIGHT, WIDTH = 1920, 2560
RGB = np.tile(skimage.data.astronaut(), (4, 5, 1))[:HEIGHT, :WIDTH].copy()
GREY = RGB[..., 1].copy()
FLOATS = GREY / np.float32(255)
WINDOW = [(j, i) for j in (-1, 0, 1) for i in (-1, 0, 1)]
LANES = hl.get_jit_target_from_environment().natural_vector_size(hl.Float(32))
x, y, z, c, strip, row = (hl.Var() for _ in range(6))

Reader = Callable[..., Any]
Pipeline = tuple[Callable[..., np.ndarray], np.ndarray, hl.Func]


class Ours:
    """What a stencil is written with, so that one text serves both languages. A stage is a function of (y, x)."""

    minimum, maximum = staticmethod(lang.minimum), staticmethod(lang.maximum)

    @staticmethod
    def stage(formula: Reader) -> Reader:
        tensor = lang.stage(formula)
        return lambda y, x: tensor[y, x]


class Theirs:
    minimum, maximum = staticmethod(hl.min), staticmethod(hl.max)

    def __init__(self) -> None:
        self.stages: list[hl.Func] = []

    def stage(self, formula: Reader) -> Reader:
        self.stages.append(f := hl.Func())
        f[x, y] = formula(y, x)
        return lambda y, x: f[x, y]


def line_buffered(stencil: Callable[[Any, Reader], Reader], image: np.ndarray) -> Pipeline:
    """Halide slides each stage down strips of rows."""

    @lang.operator
    def ours(im):
        edge = lang.extend(im, "edge")
        return lang.stage(stencil(Ours, lambda y, x: edge[y, x]), shape=im.shape)

    theirs, edge, f = Theirs(), hl.BoundaryConditions.repeat_edge(hl.Buffer(image)), hl.Func()
    f[x, y] = stencil(theirs, lambda y, x: edge[x, y])(y, x)
    lanes = LANES * 4 // image.itemsize
    f.split(y, strip, row, 64).vectorize(x, lanes)
    if image.itemsize == 1:  # Halide would gather bytes one by one from the clamped input.
        edge.store_at(f, strip).compute_at(f, row).vectorize(hl._0, lanes)
    for stage in theirs.stages:
        stage.store_at(f, strip).compute_at(f, row).vectorize(x, lanes)
    return ours, image, f


def harris(b: Any, at: Reader) -> Reader:
    dx = b.stage(lambda y, x: sum((2 - abs(j)) * (at(y + j, x + 1) - at(y + j, x - 1)) for j in (-1, 0, 1)))
    dy = b.stage(lambda y, x: sum((2 - abs(i)) * (at(y + 1, x + i) - at(y - 1, x + i)) for i in (-1, 0, 1)))

    def response(y, x):
        xx, yy, xy = (
            sum(p(y + j, x + i) * q(y + j, x + i) for j, i in WINDOW) for p, q in ((dx, dx), (dy, dy), (dx, dy))
        )
        return xx * yy - xy * xy - (xx + yy) * (xx + yy) / 25

    return response


def median_of_nine(b: Any, at: Reader) -> Reader:
    def middle(p, q, r):
        return b.maximum(b.minimum(b.maximum(p, q), r), b.minimum(p, q))

    def lowest(*values):
        return reduce(b.minimum, values)

    def highest(*values):
        return reduce(b.maximum, values)

    def down(pick):
        return b.stage(lambda y, x: pick(at(y - 1, x), at(y, x), at(y + 1, x)))

    columns = ((highest, down(lowest)), (middle, down(middle)), (lowest, down(highest)))
    return lambda y, x: middle(*(pick(s(y, x - 1), s(y, x), s(y, x + 1)) for pick, s in columns))


def chain_of_blurs(b: Any, at: Reader) -> Reader:
    def blurred(source, j, i):
        return lambda y, x: sum(source(y + k * j, x + k * i) for k in range(-2, 3)) / 4

    for number in range(7):
        at = b.stage(blurred(at, number % 2, 1 - number % 2))
    return blurred(at, 1, 0)


def colour_matrix() -> Pipeline:
    matrix = ((420, -120, -44), (-60, 380, -64), (10, -150, 396))

    def mixed(at, c, select):
        red, green, blue = (sum(weight * at(k) for k, weight in enumerate(weights)) >> 8 for weights in matrix)
        return select(c == 0, red, select(c == 1, green, blue))

    @lang.operator
    def ours(im):
        def pixel(y, x, c):
            value = mixed(lambda k: im[y, x, k].astype("int32"), c, lang.select)
            return lang.minimum(lang.maximum(value, 0), 255).astype("uint8")

        return lang.stage(pixel, shape=im.shape)

    source, f = hl.Buffer(RGB), hl.Func()
    f[c, x, y] = hl.u8_sat(mixed(lambda k: hl.i32(source[k, x, y]), c, hl.select))
    f.bound(c, 0, 3).unroll(c).vectorize(x, 2 * LANES).output_buffer().dim(0).set_extent(3).dim(1).set_stride(3)
    return ours, RGB, f


def equalization() -> Pipeline:
    @lang.operator
    def ours(im):
        counts = lang.stage(lambda level: 0, shape=(256,), dtype="int32")

        @lang.update
        def count(y, x):
            counts[im[y, x]] += 1

        below = lang.stage(lambda level: counts[level])

        @lang.update
        def add_up(level):
            below[level + 1] += below[level]

        curve = lang.stage(lambda level: (below[level] * (255 / (HEIGHT * WIDTH))).astype("uint8"))
        return lang.stage(lambda y, x: curve[im[y, x]])

    source, counts, below, curve, f = hl.Buffer(GREY), *(hl.Func() for _ in range(4))
    pixels, levels = hl.RDom([(0, WIDTH), (0, HEIGHT)]), hl.RDom([(1, 255)])
    counts[x] = 0
    counts[hl.i32(source[pixels.x, pixels.y])] += 1
    below[x] = counts[x]
    below[levels.x] += below[levels.x - 1]
    curve[x] = hl.u8(below[x] * hl.f32(255 / (HEIGHT * WIDTH)))
    f[x, y] = curve[hl.i32(source[x, y])]
    for stage in (counts, below, curve):
        stage.compute_root()
    return ours, GREY, f.vectorize(x, LANES)


def recursive_blur() -> Pipeline:
    """Down, up, right and left. Halide transposes between the pairs, so that all four run in vectors."""

    @lang.operator
    def ours(im):
        b, (bottom, right) = lang.stage(lambda y, x: im[y, x]), (size - 1 for size in im.shape)

        def step(here, before):
            b[here] = 0.75 * b[before] + 0.25 * b[here]

        lang.update(lambda y, x: step((y + 1, x), (y, x)))
        lang.update(lambda y, x: step((bottom - 1 - y, x), (bottom - y, x)))
        lang.update(lambda y, x: step((y, x + 1), (y, x)))
        lang.update(lambda y, x: step((y, right - 1 - x), (y, right - x)))
        return b

    def transposed(source, height):
        b, f, r, tile = hl.Func(), hl.Func(), hl.RDom([(1, height - 1)]).x, hl.Var()
        b[x, y] = source[x, y]
        b[x, r] = hl.f32(0.75) * b[x, r - 1] + hl.f32(0.25) * b[x, r]
        b[x, height - 1 - r] = hl.f32(0.75) * b[x, height - r] + hl.f32(0.25) * b[x, height - 1 - r]
        f[x, y] = b[y, x]
        f.compute_root().tile(x, y, tile, strip, x, y, LANES, 4 * LANES).vectorize(x)
        b.compute_at(f, strip).vectorize(x, LANES)
        for number in range(2):
            b.update(number).reorder(x, r).vectorize(x, LANES)
        return f

    return ours, FLOATS, transposed(transposed(hl.Buffer(FLOATS), HEIGHT), WIDTH)


def bilateral_grid(cell: int = 8, levels: int = 10) -> Pipeline:
    def taps(at):
        return at(-2) + 4 * at(-1) + 6 * at(0) + 4 * at(1) + at(2)

    def sliced(grid, value, whole, y, x):
        def mix(at, share):
            return at(0) + (at(1) - at(0)) * share

        def channel(c):
            def plane(k):
                return mix(lambda j: mix(lambda i: grid(y // cell + j, x // cell + i, whole + k, c), right), down)

            return mix(plane, value * levels - whole)

        right, down = (x % cell * 1.0 / cell), (y % cell * 1.0 / cell)
        return channel(0) / channel(1)

    @lang.operator
    def ours(im):
        edge, cells = lang.extend(im, "edge"), [size // cell + 6 for size in im.shape]
        counts = lang.stage(lambda y, x, c, z: 0.0, shape=(*cells, 2, levels + 6))

        @lang.update(shape=(*cells, cell, cell, 2))
        def splat(y, x, j, i, c):
            value = edge[cell * (y - 2) + j - cell // 2, cell * (x - 2) + i - cell // 2]
            counts[y, x, c, (value * levels + 2.5).astype("int32")] += lang.select(c == 0, value, 1)

        deep = lang.stage(lambda y, x, c, z: taps(lambda k: counts[y, x, c, z + 2 + k]))
        wide = lang.stage(lambda y, x, c, z: taps(lambda k: deep[y, x + 2 + k, c, z]))
        grid = lang.stage(lambda y, x, c, z: taps(lambda k: wide[y + 2 + k, x, c, z]))

        def pixel(y, x):
            whole = (im[y, x] * levels).astype("int32")
            return sliced(lambda y, x, z, c: grid[y, x, c, z], im[y, x], whole, y, x)

        return lang.stage(pixel, shape=im.shape)

    edge, r = hl.BoundaryConditions.repeat_edge(hl.Buffer(FLOATS)), hl.RDom([(0, cell), (0, cell)])
    counts, deep, wide, grid, f = (hl.Func() for _ in range(5))
    value = hl.clamp(edge[cell * x + r.x - cell // 2, cell * y + r.y - cell // 2], 0, 1)
    counts[x, y, z, c] = hl.f32(0)
    counts[x, y, hl.i32(value * levels + hl.f32(0.5)), c] += hl.select(c == 0, value, 1)
    deep[x, y, z, c] = taps(lambda k: counts[x, y, z + k, c])
    wide[x, y, z, c] = taps(lambda k: deep[x + k, y, z, c])
    grid[x, y, z, c] = taps(lambda k: wide[x, y + k, z, c])
    value = hl.clamp(edge[x, y], 0, 1)
    f[x, y] = hl.f32(sliced(lambda y, x, z, c: grid[x, y, z, c], value, hl.i32(value * levels), y, x))
    deep.compute_root().reorder(c, z, x, y).vectorize(x, LANES).unroll(c)
    counts.compute_at(deep, y).update().reorder(c, r.x, r.y, x, y).unroll(c)
    for stage in (wide, grid):
        stage.compute_root().reorder(c, x, y, z).vectorize(x, LANES).unroll(c)
    return ours, FLOATS, f.vectorize(x, LANES)


def gaussian(taps: int = 15) -> Pipeline:
    """Separable, on interleaved pixels, written as reductions."""
    weights = np.exp(-(np.linspace(-2, 2, taps, dtype=np.float32) ** 2))
    weights, reach = weights / weights.sum(), taps // 2

    @lang.operator
    def ours(im, k):
        edge = lang.extend(im, "edge")
        down = lang.stage(lambda y, x, c: lang.sum(lambda j: k[j] * edge[y + j - reach, x, c]))
        return lang.stage(lambda y, x, c: lang.sum(lambda i: k[i] * down[y, x + i - reach, c]), shape=im.shape)

    source, k, edge, down, f = hl.Buffer(RGB), hl.Buffer(weights), *(hl.Func() for _ in range(3))
    edge[c, x, y] = hl.f32(source[c, hl.clamp(hl.likely(x), 0, WIDTH - 1), hl.clamp(y, 0, HEIGHT - 1)])
    down[c, x, y] = sum(k[hl.i32(j)] * edge[c, x, y + j - reach] for j in range(taps))
    f[c, x, y] = sum(k[hl.i32(i)] * down[c, x + i - reach, y] for i in range(taps))
    f.split(y, strip, row, 64).bound(c, 0, 3).unroll(c).vectorize(x, 2 * LANES)
    f.output_buffer().dim(0).set_extent(3).dim(1).set_stride(3)
    for stage in (edge.store_at(f, strip), down):
        stage.compute_at(f, row).reorder_storage(x, c, y).unroll(c).vectorize(x, 2 * LANES)
    return partial(ours, k=weights), RGB, f


def non_local_means(side: int = 7) -> Pipeline:
    """On 640 x 480, with a search area and patches of one size."""
    image, near = FLOATS[:480, :640].copy(), range(-(side // 2), side // 2 + 1)

    @lang.operator
    def ours(im):
        edge = lang.extend(im, "edge")

        def other(j, i, y, x):
            return edge[y + j - side // 2, x + i - side // 2]

        error = lang.stage(lambda j, i, y, x: (edge[y, x] - other(j, i, y, x)) ** 2)
        down = lang.stage(lambda j, i, y, x: sum(error[j, i, y + k, x] for k in near))
        weight = lang.stage(lambda j, i, y, x: lang.exp(-2 * sum(down[j, i, y, x + k] for k in near)))

        def pixel(y, x):
            total = lang.sum(lambda j, i: weight[j, i, y, x] * other(j, i, y, x), (side, side))
            return total / lang.sum(lambda j, i: weight[j, i, y, x], (side, side))

        return lang.stage(pixel, shape=im.shape)

    edge, r = hl.BoundaryConditions.repeat_edge(hl.Buffer(image)), hl.RDom([(near[0], side)] * 2)
    (error, down, sums, f), (i, j, tile) = (hl.Func() for _ in range(4)), (hl.Var() for _ in range(3))
    error[x, y, i, j] = hl.pow(edge[x, y] - edge[x + i, y + j], 2)
    down[x, y, i, j] = sum(error[x, y + k, i, j] for k in near)
    weight = hl.exp(-2 * sum(down[x + k, y, r.x, r.y] for k in near))
    sums[x, y] = hl.f32(0), hl.f32(0)
    sums[x, y] = sums[x, y][0] + weight * edge[x + r.x, y + r.y], sums[x, y][1] + weight
    f[x, y] = sums[x, y][0] / sums[x, y][1]
    f.tile(x, y, tile, strip, x, y, 128, 16).vectorize(x, LANES)
    sums.compute_at(f, tile).vectorize(x, LANES).update().reorder(x, y, r.x, r.y).vectorize(x, LANES)
    for stage in (error, down):
        stage.compute_at(sums, r.x).vectorize(x, LANES)
    edge.compute_at(f, tile).vectorize(hl._0, LANES)
    return ours, image, f


PIPELINES: dict[str, Callable[[], Pipeline]] = {
    "harris": partial(line_buffered, harris, FLOATS),
    "median": partial(line_buffered, median_of_nine, GREY),
    "eight-blurs": partial(line_buffered, chain_of_blurs, FLOATS),
    "colour-matrix": colour_matrix,
    "equalization": equalization,
    "recursive-blur": recursive_blur,
    "bilateral-grid": bilateral_grid,
    "gaussian": gaussian,
    "non-local-means": non_local_means,
}


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print("| Pipeline | tensorkiln ms | Halide ms | Speedup | Compile s |")
    for name in sys.argv[1:] or PIPELINES:
        ours, image, theirs = PIPELINES[name]()
        start = time.perf_counter()
        got = ours(image)
        seconds, expected = time.perf_counter() - start, np.empty_like(got)
        runs = {"ours": partial(ours, image, out=got), "theirs": partial(theirs.realize, hl.Buffer(expected))}
        rounds = rounds_of(runs, 5, 0.1)
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)
        cells = " | ".join(f"{1e3 * median(times[name] for times in rounds):.1f}" for name in runs)
        print(f"| {name} | {cells} | {median(t['theirs'] / t['ours'] for t in rounds):.2f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
