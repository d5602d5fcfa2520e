"""Small multi-stage algorithms on an `m` by `n` input, each with its meaning in NumPy.

Inputs hold small integers, so every order of summing gives exactly the same result.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import F32, I32, I64, U8
from tensorkiln.core.symbolic import Shape, ceil_div, index, maximum, minimum, symbol
from tensorkiln.kernel.algorithm import Reducer, Reduction, Scatter, Stage, Tensor, axes_of, compute, define, greater
from tensorkiln.kernel.expr import Index, case, constant, guard, lookup, select
from tensorkiln.kernel.tuples import tuple_of
from tensorkiln.ops.primitives.reduce import Peak


@dataclass
class Example:
    output: Stage
    inputs: tuple[Tensor, ...]
    expected: Callable
    shape: Shape | None = None
    """That of the result, if the output scatters."""


def doubled(x):
    return compute("doubled", x.shape, lambda *i: x[i] * 2)


def padded(x):
    m, n = x.shape
    return compute("padded", (m + 2, n + 2), lambda i, j: guard([i - 1, m - i, j - 1, n - j], x[i - 1, j - 1], 0))


def windows(x):
    m, n = x.shape
    return np.array([[np.pad(x, 1)[i : i + m, j : j + n] for j in range(3)] for i in range(3)])


def matmul(m, n):
    a, w, k = Tensor("a", F32, (m, n)), Tensor("w", F32, (n, 19), is_constant=True), index("k", n)
    bias, left = Tensor("bias", F32, (19,), is_constant=True), doubled(a)
    total = compute("total", (m, 19), lambda i, j: Reduction(Reducer.SUM, (k,), left[i, k] * w[k, j]))
    out = compute("out", (m, 19), lambda i, j: greater(total[i, j] + bias[j], constant(F32, 0)))
    return Example(out, (a, w, bias), lambda a, w, bias: np.maximum(2 * a @ w + bias, 0))


def stencils(m, n):
    x, w, (u, v) = Tensor("x", F32, (m, n)), Tensor("w", F32, (3, 3), is_constant=True), axes_of({"u": 3, "v": 3})
    first = padded(x)
    blur = compute("blur", (m, n), lambda i, j: Reduction(Reducer.SUM, (u, v), first[i + u, j + v] * w[u, v]))
    second = padded(blur)
    out = compute("out", (m, n), lambda i, j: second[i, j + 1] - second[i + 2, j + 2] + second[i + 1, j])

    def expected(x, w):
        around = windows(np.einsum("uvij,uv->ij", windows(x), w))
        return around[0, 1] - around[2, 2] + around[1, 0]

    return Example(out, (x, w), expected)


def pooling(m, n):
    x, (u, v) = Tensor("x", F32, (m, n)), axes_of({"u": 3, "v": 3})
    source, shape = padded(doubled(x)), (ceil_div(m, 2), ceil_div(n, 2))
    out = compute("out", shape, lambda i, j: Reduction(Reducer.MAX, (u, v), source[2 * i + u, 2 * j + v]))
    return Example(out, (x,), lambda x: windows(2 * x).max((0, 1))[::2, ::2])


def upsampling(m, n):
    x = Tensor("x", F32, (m, n))
    source = doubled(x)
    large = compute("large", (2 * m, 3 * n), lambda i, j: source[i // 2, j // 3] + Index(j).cast(F32))
    out = compute("out", large.shape, lambda i, j: large[2 * m - 1 - i, j] + 1)
    return Example(out, (x,), lambda x: (2 * x).repeat(2, 0).repeat(3, 1)[::-1] + np.arange(3 * x.shape[1]) + 1)


def edges(m, n):
    x = Tensor("x", F32, (m, n))
    source = doubled(x)
    near = compute("near", (m, n), lambda i, j: source[maximum(i - 1, 0), minimum(j + 2, n - 1)])
    out = compute("out", (m, n), lambda i, j: near[i, (j + 1) % maximum(n, 1)] + near[i, j])

    def expected(x):
        rows, columns = map(np.arange, x.shape)
        near = 2 * x[np.maximum(rows - 1, 0)][:, np.minimum(columns + 2, len(columns) - 1)]
        return np.roll(near, -1, 1) + near

    return Example(out, (x,), expected)


def clamped(x, i, j, *rest):
    return x[*(minimum(maximum(at, 0), size - 1) for at, size in zip((i, j), x.shape, strict=False)), *rest]


def at_edges(x, rows, columns):
    return x[np.clip(rows, 0, len(x) - 1)][:, np.clip(columns, 0, x.shape[1] - 1)]


def clamped_chain(m, n):
    """Stencils behind boundary conditions, with the first stage read both at once and through the others."""
    x = Tensor("x", F32, (m, n))
    first = doubled(x)
    second = compute("second", (m, n), lambda i, j: clamped(first, i - 2, j + 1) + clamped(first, i + 1, j - 1))
    third = compute("third", (m, n), lambda i, j: clamped(second, i + 1, j) - clamped(second, i + 3, j - 3))
    out = compute("out", (m, n), lambda i, j: clamped(third, i - 1, j + 2) + third[i, j] + first[i, j])

    def expected(x):
        i, j = map(np.arange, x.shape)
        second = at_edges(2 * x, i - 2, j + 1) + at_edges(2 * x, i + 1, j - 1)
        third = at_edges(second, i + 1, j) - at_edges(second, i + 3, j - 3)
        return at_edges(third, i - 1, j + 2) + third + 2 * x

    return Example(out, (x,), expected)


def pyramid(m, n):
    x, half = Tensor("x", F32, (m, n)), (ceil_div(m, 2), ceil_div(n, 2))
    source = doubled(x)
    small = compute("small", half, lambda i, j: clamped(source, 2 * i - 1, 2 * j + 1) + source[2 * i, 2 * j])

    def element(i, j):
        return small[i // 2, j // 2] - clamped(small, i // 2 - 1 + 2 * (i % 2), j // 2 - 1 + 2 * (j % 2))

    def expected(x):
        i, j = map(np.arange, x.shape)
        small = at_edges(2 * x, i[::2] - 1, j[::2] + 1) + 2 * x[::2, ::2]
        return at_edges(small, i // 2, j // 2) - at_edges(small, i // 2 - 1 + 2 * (i % 2), j // 2 - 1 + 2 * (j % 2))

    return Example(compute("out", (m, n), element), (x,), expected)


def pixels(m, n):
    """Interleaved bytes, read backwards, with a wrap-around and a choice by the parity of the column."""
    x = Tensor("x", U8, (m, n, 3))
    turned = compute("turned", x.shape, lambda i, j, c: x[i, n - 1 - j, 2 - c] + x[i, (j + 2) % maximum(n, 1), 1])

    def element(i, j, c):
        return select(Index(j % 2) > 0, clamped(turned, i + 1, j - 1, c), turned[i, j, 0])

    def expected(x):
        i, j = map(np.arange, x.shape[:2])
        turned = x[:, ::-1, ::-1] + np.roll(x, -2, 1)[..., 1:2]
        return np.where(j[:, None] % 2, at_edges(turned, i + 1, j - 1), turned[..., :1])

    return Example(compute("out", x.shape, element), (x,), expected)


def reshaping(m, n):
    x = Tensor("x", F32, (m, n))
    source = doubled(x)
    flat = compute("flat", (m * n,), lambda i: source[i // n, i % n] + 1)
    out = compute("out", (m, n), lambda i, j: flat[j * m + i] * 3)
    return Example(out, (x,), lambda x: 3 * (2 * x + 1).reshape(x.shape[::-1]).T)


def concatenation(m, n):
    x, y = Tensor("x", F32, (m, n)), Tensor("y", F32, (m, 8))
    first, last = doubled(y), doubled(x)

    def element(i, j):
        return guard([7 - j], first[i, j], guard([n + 7 - j], x[i, j - 8], last[i, j - n - 8]))

    joined = compute("joined", (m, 2 * n + 8), element)
    out = compute("out", joined.shape, lambda i, j: joined[i, j] - 1)
    return Example(out, (x, y), lambda x, y: np.hstack([2 * y, x, 2 * x]) - 1)


def lookups(m, n):
    table, rows, columns = Tensor("table", F32, (4, n)), Tensor("rows", I32, (m,)), Tensor("columns", I32, (m, n))
    source = doubled(table)
    picked = compute("picked", (m, n), lambda i, j: lookup("row", rows[i], 4, lambda row: source[row, j]))
    out = compute("out", (m, n), lambda i, j: lookup("column", columns[i, j], n, lambda column: picked[i, column]))

    def expected(table, rows, columns):
        return np.take_along_axis(2 * table[rows.clip(0, 3)], columns.clip(0, table.shape[1] - 1), 1)

    return Example(out, (table, rows, columns), expected)


def clamped_lookups(m, n):
    """Where the clamp starts depends on the data."""
    x, shifts = Tensor("x", F32, (m, n)), Tensor("shifts", I32, (m, n))
    out = compute("out", (m, n), lambda i, j: lookup("shift", shifts[i, j], 4, lambda by: clamped(x, i, j + by)))

    def expected(x, shifts):
        columns = np.arange(x.shape[1]) + shifts.clip(0, 3)
        return np.take_along_axis(x, columns.clip(0, x.shape[1] - 1), 1)

    return Example(out, (x, shifts), expected)


def cases(m, n):
    x, y, k = Tensor("x", F32, (m, n)), Tensor("y", F32, (m, n)), index("k", 3)
    source = doubled(x)
    forms = compute("forms", (m, 3, n), lambda i, c, j: case(c, [source[i, j], y[i, j], source[i, j] - y[i, j]]))
    out = compute("out", (m, n), lambda i, j: Reduction(Reducer.SUM, (k,), forms[i, k, j] * Index(k + 1).cast(F32)))
    return Example(out, (x, y), lambda x, y: 8 * x - y)


def row_statistics(m, n):
    x, k = Tensor("x", F32, (m, n)), index("k", n)
    top = compute("top", (m,), lambda i: Reduction(Reducer.MAX_NUMBER, (k,), x[i, k]))
    shifted = compute("shifted", (m, n), lambda i, j: x[i, j] - top[i])
    total = compute("total", (m,), lambda i: Reduction(Reducer.SUM, (k,), shifted[i, k] * shifted[i, k]))
    out = compute("out", (m, n), lambda i, j: shifted[i, j] + total[i])

    def expected(x):
        shifted = x - x.max(1, keepdims=True, initial=-9)
        return shifted + (shifted**2).sum(1, keepdims=True)

    return Example(out, (x,), expected)


def peaks(m, n):
    """Both values of a tuple are read, and their types differ in width. So few values make many ties."""
    x, k, reducer = Tensor("x", F32, (m, n)), index("k", n), Peak(False, F32, I64)
    source = doubled(x)
    best = compute("best", (m,), lambda i: Reduction(reducer, (k,), tuple_of(source[i, k], Index(k))))

    def element(i, j):
        peak, position = reducer.values(best[i])
        return x[i, j] - peak + 100 * position.cast(F32)

    def expected(x):
        return x - 2 * x.max(1, keepdims=True) + 100 * x.argmax(1, keepdims=True) if x.size else x

    return Example(compute("out", (m, n), element), (x,), expected)


def last_peaks(m, n):
    """A tuple that is reduced over two axes, for each column."""
    x, (u, v) = Tensor("x", I32, (m, n)), axes_of({"u": 2, "v": m})
    reducer, position = Peak(True, I32, I32), Index(u * m + v).cast(I32)
    best = compute("best", (n,), lambda j: Reduction(reducer, (u, v), tuple_of(x[v, j] ^ Index(u).cast(I32), position)))
    out = compute("out", (n,), lambda j: reducer.values(best[j])[1])

    def expected(x):
        return 2 * len(x) - 1 - np.vstack([x, x ^ 1])[::-1].argmax(0) if len(x) else np.zeros(x.shape[1])

    return Example(out, (x,), expected)


def counting(m, n):
    x, (u, v) = Tensor("x", I32, (m, n)), axes_of({"u": m, "v": n})
    positive = compute("positive", (m, n), lambda i, j: x[i, j] > 0)
    count = compute("count", (), lambda: Reduction(Reducer.SUM, (u, v), positive[u, v].cast(I32)))
    out = compute("out", (m, n), lambda i, j: select(positive[i, j], count[()], x[i, j]))
    return Example(out, (x,), lambda x: np.where(x > 0, (x > 0).sum(), x))


def diagonal(m, n):
    """Two reads that keep no fixed distance, so their region can only be estimated."""
    x = Tensor("x", I64, (m, n), is_constant=True)
    source = doubled(x)
    middle = compute("middle", (m, n), lambda i, j: source[i, j] + 1)
    out = compute("out", (m // 2, n // 2), lambda i, j: middle[i, j] - middle[2 * i, j] * middle[i, 2 * j])

    def expected(x):
        middle, i, j = 2 * x + 1, *np.ogrid[: len(x) // 2, : x.shape[1] // 2]
        return middle[i, j] - middle[2 * i, j] * middle[i, 2 * j]

    return Example(out, (x,), expected)


def strided_sums(m, n):
    """The reduced axis shares its name with a kept one, and reads with a stride even when it is empty."""
    x, k = Tensor("x", F32, (m, n)), index("i0", n // 3)
    source, i = doubled(x), symbol("i0", 0, m - 1, typical=1)
    out = define("out", (i,), Reduction(Reducer.SUM, (k,), source[i, 3 * k + 2]))
    return Example(out, (x,), lambda x: 2 * x[:, 2::3].sum(1))


def scattering(m, n):
    """Tiles of 4 columns that overhang the edge, as a Winograd convolution's do."""
    x, k = Tensor("x", F32, (m, n)), index("k", 2)
    tile, i, j = axes = axes_of({"tile": ceil_div(n, 4), "i": m, "j": 4})
    tiles = define("tiles", axes, guard([n - 1 - 4 * tile - j], x[i, 4 * tile + j], 0))
    place = Scatter(i * n + 4 * tile + j, (n - 1 - 4 * tile - j,))
    out = define("out", axes, Reduction(Reducer.SUM, (k,), tiles[axes] + 1), place)
    return Example(out, (x,), lambda x: 2 * x + 2, (m, n))


def transposing(m, n):
    x, (i, j) = Tensor("x", F32, (m, n)), axes_of((m + 1, n))
    out = define("out", (i, j), doubled(x)[i, j] + 1, Scatter(j * m + i, (m - 1 - i,)))
    return Example(out, (x,), lambda x: 2 * x.T + 1, (n, m))


ALGORITHMS = [
    *(matmul, stencils, pooling, upsampling, edges, reshaping, concatenation),
    *(lookups, cases, row_statistics, counting, diagonal, strided_sums, scattering, transposing),
    *(peaks, last_peaks, clamped_chain, pyramid, pixels),
]
