"""For each kind of kernel, a function that draws a graph of that kind with sizes at the edges of its tiles."""

from dataclasses import replace

import numpy as np

from tensorkiln.core.dtypes import BOOL, F32, F64, I8, I16, I32, I64, U8
from tensorkiln.core.indexing import is_static
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.kernel.attention_stages import KeyWindow
from tensorkiln.ops.composites.statistics import position_of
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.attention import Adjustment, Attention
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import Gather, concat, pad
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.reduce import Normalize, Softmax, reduce
from tensorkiln.ops.primitives.reindex import broadcast_to, move_axis, reindex, reshape, slice_axis, transpose
from tensorkiln.ops.primitives.window import Window, conv, pool

ROW_TILES = (2, 3, 4, 6, 12)


def _columns(s):
    return s.edge(s.lanes, 2 * s.lanes, 3 * s.lanes)


def source(s, *shape, dtype=F32):
    """An operand as kernels meet it: in memory, behind a view, or with work inlined."""
    match s.pick("plain", "plain", "transposed", "negated", "joined"):
        case "transposed":
            order = s.random.permutation(len(shape)).tolist()
            return transpose(s.input(*(shape[axis] for axis in np.argsort(order)), dtype=dtype), order)
        case "negated" if dtype != BOOL:
            return ew.negate(s.input(*shape, dtype=dtype))
        case "joined" if isinstance(shape[-1], int) and shape[-1] > 1:
            widths = (shape[-1] // 2, shape[-1] - shape[-1] // 2)
            return concat([s.input(*shape[:-1], width, dtype=dtype) for width in widths], len(shape) - 1)
    return s.input(*shape, dtype=dtype)


def finished(s, x):
    """With one of the usual epilogues."""
    match s.pick("none", "bias", "residual", "transposed") if x.dtype != BOOL else "none":
        case "bias" if is_static(x.shape[-1:]):
            return ew.maximum(ew.add(x, s.weights(*x.shape[-1:], dtype=x.dtype)), 0)
        case "residual" if is_static(x.shape):
            return ew.add(x, s.operand(*x.shape, dtype=x.dtype))
        case "transposed":
            return transpose(x, s.random.permutation(x.rank).tolist())
    return x


def dense(s, dtype=F32, rows=None):
    rows = rows or [*s.pick([], [s.free(2)]), s.free(*ROW_TILES)]
    depth = s.edge(4, 3, 16)
    left = source(s, *rows, depth, dtype=dtype)
    return finished(s, matmul(left, s.operand(depth, _columns(s), dtype=dtype)))


def one_row(s):
    return dense(s, rows=[1])


def other_dtypes(s):
    return dense(s, s.pick(F64, I32, I64, I8))


def batched(s):
    batch, depth = [s.free(2), s.edge(2)], s.free(4, 3)
    left, right = ([s.pick(size, size, 1) for size in batch] for _ in range(2))
    a, b = source(s, *left, s.free(*ROW_TILES), depth), source(s, *right, depth, s.free(s.lanes, 2 * s.lanes))
    return finished(s, matmul(a, b))


def picked_matrices(s):
    """Each of a batch takes its right operand from a stack of weights, which may be packed."""
    batch, depth, columns = s.free(2, least=2), s.pick(16, 40), _columns(s)
    stack = s.weights(3, depth, columns)
    if s.pick(False, True):
        words, scales = s.weights(3, depth // 8, columns, dtype=I32), s.weights(3, -(-depth // 16), columns)
        stack = stack.graph.add(Unpack(4, depth, 16), words, scales)
    picked = stack.graph.add(Gather(0), stack, s.input(batch, dtype=I32))
    return finished(s, matmul(source(s, batch, s.free(*ROW_TILES), depth), picked))


def window_of(s, rank, sizes=(1, 2, 3, 3, 5), steps=(1, 1, 2, 3)):
    size = tuple(s.pick(*sizes) for _ in range(rank))
    strides, dilations = (tuple(s.pick(*options) for _ in size) for options in (steps, steps[:3]))
    padding = tuple(s.pick((0, 0), (n // 2, n // 2), (0, n - 1), (n, 1)) for n in size)
    return Window(size, strides, dilations, padding)


def image_shape(s, window):
    tiles = [(2, 3)] * (len(window.size) - 1) + [(4, 6, 12)]
    smallest = [max(reach - sum(pair), 0) for reach, pair in zip(window.reach, window.padding, strict=True)]
    return [s.pick(1, s.free(2)), *(s.free(*t, least=n) for t, n in zip(tiles, smallest, strict=True))]


def _convolution(s, window, groups, inputs, outputs, filters=None):
    x = source(s, *image_shape(s, window), groups * inputs)
    return finished(s, conv(x, (filters or s.operand)(groups * outputs, inputs, *window.size), window, groups))


def direct(s, rank=2):
    return _convolution(s, window_of(s, rank), 1, s.pick(1, 3, 4, 9), _columns(s))


def one_and_three_axes(s):
    return direct(s, s.pick(1, 3))


def grouped(s):
    return _convolution(s, window_of(s, s.pick(1, 2)), s.pick(2, 3), s.pick(2, 3, 8), s.edge(s.lanes))


def winograd(s, size=None):
    size = size or s.pick((3, 3), (1, 3), (7, 1), (2, 2), (5, 5), (3, 5), (3,), (4,))
    padding = tuple(s.pick((0, 0), (n // 2, n // 2), (0, n)) for n in size)
    window = Window(size, (1,) * len(size), (1,) * len(size), padding)
    return _convolution(s, window, 1, max(s.edge(s.lanes), 8), _columns(s), s.weights)


def general_winograd(s):
    """Strides, dilations, groups, volumes, and filters that have to be cut into parts."""
    rank, groups = s.pick(1, 2, 2, 3), s.pick(1, 1, 2, 3)
    window = window_of(s, rank, sizes=(3, 3, 2, 4, 9) if rank < 3 else (1, 3, 3), steps=(1, 2, 2, 3, 1))
    return _convolution(s, window, groups, s.pick(8, 9, s.lanes + 8), s.edge(s.lanes), s.weights)


def _widely_padded(s):
    size = tuple(s.pick(2, 3, 5) for _ in range(s.pick(1, 2, 2)))
    strides, dilations = (tuple(s.pick(*options) for _ in size) for options in ((1, 1, 2, 3), (4, 9)))
    totals = [(n - 1) * dilation for n, dilation in zip(size, dilations, strict=True)]
    return Window(size, strides, dilations, tuple(s.pick((n // 2 + 8, n // 2), (n + 8, 0), (0, n + 8)) for n in totals))


def widely_padded(s):
    return _convolution(s, _widely_padded(s), s.pick(1, 1, 2), s.pick(2, 3, 4), _columns(s))


def widely_padded_channels(s):
    window, channels = _widely_padded(s), max(_columns(s), 2)
    if s.pick(False, True):
        return _convolution(s, window, channels, 1, 1)
    return finished(s, pool(s.pick(Reducer.MAX, Reducer.SUM), source(s, *image_shape(s, window), channels), window))


def planes(s):
    """A window on an image that lies channel by channel."""
    window, channels = window_of(s, s.pick(1, 2, 2, 3)), s.pick(2, 3, 5)
    batch, *space, width = image_shape(s, window)
    x = move_axis(s.input(batch, channels, *space, width + s.pick(0, 2 * s.lanes, 9 * s.lanes)), 1, -1)
    is_pool, filters = s.pick(False, True), s.weights(channels, 1, *window.size)
    y = pool(s.pick(Reducer.MAX, Reducer.SUM), x, window) if is_pool else conv(x, filters, window, channels)
    return move_axis(y, -1, 1)


def depthwise(s):
    window = window_of(s, s.pick(1, 2, 2, 3)) if s.random.random() < 0.8 else window_of(s, 1, sizes=(7, 11, 13))
    return _convolution(s, window, max(_columns(s), 2), 1, s.pick(1, 1, 2))


def _narrow(s):
    """A window, few channels, and an image on which they give rows of whole vectors."""
    window, channels = window_of(s, s.pick(1, 2, 2), steps=(1, 1, 1, 2, 3)), s.lanes // s.pick(2, 2, 4)
    width = s.pick(1, 3, 13) * s.lanes // channels
    padding = (*window.padding[:-1], (window.size[-1] // 2, 0))
    window = replace(window, padding=padding)
    last = (width - 1) * window.strides[-1] + window.reach[-1] - padding[-1][0]
    return window, channels, [*image_shape(s, window)[:-1], last]


def few_outputs(s):
    (window, outputs, image), inputs = _narrow(s), s.pick(1, 3, 8)
    return finished(s, conv(source(s, *image, inputs), s.weights(outputs, inputs, *window.size), window))


def few_channels(s):
    window, channels, image = _narrow(s)
    x, filters = source(s, *image, channels), s.operand(channels, 1, *window.size)
    return finished(s, s.pick(conv(x, filters, window, channels), pool(Reducer.MAX, x, window)))


def tall_channels(s):
    return _convolution(s, window_of(s, 2), max(_columns(s), 2), 1, 1)


def pooling(s):
    window, dtype = window_of(s, s.pick(1, 2, 2, 3)), s.pick(F32, F32, F64, U8, I8)
    x = source(s, *image_shape(s, window), s.free(s.lanes, 2 * s.lanes), dtype=dtype)
    return finished(s, pool(s.pick(Reducer.MAX, Reducer.SUM) if dtype.is_float else Reducer.MAX, x, window))


def band(s):
    window, depth, channels = window_of(s, s.pick(1, 2, 2, 2, 3)), s.edge(4, 3), max(_columns(s), 2)
    dtype = s.pick(F32, F32, F32, F64, I32)
    x = matmul(s.input(*image_shape(s, window), depth, dtype=dtype), s.weights(depth, channels, dtype=dtype))
    x = s.pick(x, ew.maximum(ew.add(x, s.weights(channels, dtype=dtype)), 0))
    x = ew.cast(x, s.pick(F32, U8) if dtype == I32 else s.pick(dtype, F32))
    if x.dtype == U8 or s.random.random() < 0.3:
        return finished(s, pool(Reducer.MAX, x, window))
    return finished(s, conv(x, s.weights(channels, 1, *window.size, dtype=x.dtype), window, channels))


def chain(s):
    """Two to four layers, of which the first may be a convolution of a picture."""
    x, kinds = source(s, s.pick(1, s.free(2)), s.pick(17, 24), s.pick(17, 30), 3), ["picture", "depthwise"]
    for kind in s.pick(kinds, ["depthwise"], ["pointwise", "pointwise"]) + s.pick(["pointwise"], ["pool", "pointwise"]):
        window, channels, outputs = (
            window_of(s, 2, sizes=(2, 3), steps=(1, 1, 1, 2)),
            x.shape[-1],
            s.pick(4, _columns(s)),
        )
        match kind:
            case "picture":
                x = conv(x, s.weights(max(outputs, 2), channels, *window.size), window)
            case "pointwise":
                x = matmul(x, s.weights(channels, max(outputs, 2)))
            case "depthwise":
                x = s.pick(x, pad(x, [(0, 0), (0, 1), (1, 1), (0, 0)], 1))
                x = conv(x, s.weights(channels, 1, *window.size), window, channels)
            case "pool":
                x = pool(Reducer.SUM, x, window)
        x = s.pick(x, ew.maximum(ew.add(x, s.weights(x.shape[-1])), 0))
    return finished(s, x)


def _some_shape(s):
    return [*(s.free(2, 3) for _ in range(s.pick(0, 1, 2))), s.free(s.lanes, 4 * s.lanes, 8 * s.lanes)]


def reduction(s):
    reducer, dtype = s.pick(
        *((reducer, F32) for reducer in (Reducer.SUM, Reducer.SUM, Reducer.MAX, Reducer.MIN, Reducer.MAX_NUMBER)),
        *((Reducer.SUM, F64), (Reducer.PRODUCT, I32), (Reducer.MAX, I8), (Reducer.SUM, I64), (Reducer.MIN, BOOL)),
    )
    x = source(s, s.free(4, least=2), *_some_shape(s), dtype=dtype)
    axes = [axis for axis in range(x.rank) if x.shape[axis] != 1 and s.random.random() < 0.5]
    return finished(s, reduce(reducer, x, axes or [0]))


def search(s):
    def plant_ties_and_specials(x):
        if x.dtype.kind == "f":
            x[...] = x.round()  # Zeros of both signs too.
            special = s.pick(np.nan, np.nan, np.inf, -np.inf)
            x[s.random.random(x.shape) < s.pick(0.02, 0.3, 1)] = special

    dtype = s.pick(F32, F32, F32, F32, F64, I8, U8, I32, I64, BOOL)
    shape = [s.free(4, least=2), *_some_shape(s)]
    axis = s.pick(-1, s.random.integers(len(shape))) % len(shape)
    shape[axis] = s.free(s.lanes, 4 * s.lanes, 40 * s.lanes, least=2)
    x = s.input(*shape, dtype=dtype, edit=plant_ties_and_specials)
    return position_of(s.pick(Reducer.MAX, Reducer.MIN), x, int(axis), last=s.pick(False, True))


def rows(s):
    op, dtype = s.pick(
        (Softmax(), F32), (Softmax(), F32), (Normalize(True, 0.01), F32), (Normalize(False, 0.01), s.pick(F32, F64))
    )
    return finished(s, s.graph.add(op, source(s, *_some_shape(s), dtype=dtype)))


def _mask_first_row(allowed):
    allowed[..., 0, :] = False


def windowed_attention(s):
    """Heads that may share their keys, and windows that may be empty, or reach past either end of the keys."""
    queries, past, depth, features = (
        s.free(s.lanes, 4 * s.lanes),
        s.free(128),
        s.pick(s.edge(4), 2 * s.lanes),
        _columns(s),
    )
    keys, heads = s.pick(past + queries, past) or 1, [s.pick(1, 2), s.pick(1, 3, 5)]
    shared = s.pick(heads, [heads[0], 1], [heads[0], 1])
    by_key = transpose(s.input(*shared, keys, depth), (0, 1, 3, 2))
    cached = s.pick(by_key, by_key, s.input(*shared, depth, keys))
    operands = s.input(*heads, queries, depth), cached, s.input(*shared, keys, features)
    last = s.pick(past, past, 0, -2, 3)
    window = s.pick(KeyWindow(None, last), KeyWindow(last - s.pick(0, 20, 150), last), KeyWindow(last, None))
    extras = [s.graph.constant(depth**-0.5, F32), *s.pick([], [s.input(1, 1, queries, keys)])]
    adjustments = (Adjustment(ew.multiply, (None, 0)), Adjustment(ew.add, (None, 1)))[: len(extras)]
    return finished(s, s.graph.add(Attention(adjustments, s.pick(False, True), window), *operands, *extras))


def attention(s):
    batch = s.pick([], [s.free(2)], [s.free(2), s.edge(2)])
    queries, keys, depth, features = s.free(s.lanes, 2 * s.lanes), s.free(*ROW_TILES) or 1, s.edge(4), _columns(s)
    shared = s.pick(batch, batch, [s.pick(size, 1) for size in batch], [])
    operands = [source(s, *batch, queries, depth), source(s, *shared, depth, keys)]
    operands.append(
        source(s, *shared, keys, features) if s.random.random() < 0.8 else s.operand(*shared, keys, features)
    )
    operands.append(s.graph.constant(depth**-0.5, F32))
    adjustments = [Adjustment(ew.multiply, (None, 0))]
    mask_shape = [s.pick(size, 1) for size in (*batch, queries)] + [keys]
    match s.pick("none", "added", "selected"):
        case "added":
            operands.append(s.operand(*mask_shape))
            adjustments.append(Adjustment(ew.add, (None, 1)))
        case "selected":
            operands += [s.input(*mask_shape, dtype=BOOL, edit=_mask_first_row), s.graph.constant(-np.inf, F32)]
            adjustments.append(Adjustment(ew.where, (1, None, 2)))
    return finished(s, s.graph.add(Attention(tuple(adjustments), s.pick(False, True)), *operands))


def transposition(s):
    """Large enough for squares that are transposed in registers, and for several tiles of them."""
    dtype, rows, columns = s.pick(F32, F64, I16, U8, U8, BOOL), *(s.free(16, 256, least=16) for _ in range(2))
    x = transpose(s.input(2, columns, rows, dtype=dtype), s.pick((0, 2, 1), (2, 0, 1)))
    for axis in s.pick((), (1,), (0, 2)):
        x = slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x if dtype == BOOL else s.pick(x, ew.add(x, s.input(*x.shape, dtype=dtype)))


def pixels(s):
    """Long rows of a few interleaved channels, or of none."""
    dtype, width, channels = s.pick(F32, I16, U8, U8), s.free(256, least=256), s.pick(1, 2, 3, 4)
    if s.pick(False, True):
        x = transpose(s.input(channels, 2, width, dtype=dtype), (1, 2, 0))
    else:
        x = slice_axis(s.input(2, width, channels, dtype=dtype), 2, channels - 1, channels, -1)
    return ew.cast(ew.add(x, s.operand(channels, dtype=dtype)), s.pick(dtype, F32))


def movement(s):
    dtype = s.pick(F32, F32, F64, I64, U8, BOOL)
    x = source(s, *_some_shape(s), dtype=dtype)
    for _ in range(s.pick(1, 2, 3)):
        axis = int(s.random.integers(x.rank))
        size = x.shape[axis]
        match s.pick("pad", "join", "reverse", "stride", "repeat", "flatten", "gather", "broadcast", "finish"):
            case "pad":
                x = pad(x, [s.pick((0, 0), (1, 2), (s.lanes, 0)) for _ in x.shape], 1)
            case "join":
                x = concat([x, pad(x, [(int(n == axis), 0) for n in range(x.rank)]), x], axis)
            case "reverse":
                x = slice_axis(x, axis, size - 1, size, -1)
            case "stride":
                x = slice_axis(x, axis, 0, (size + 1) // 2, 2)
            case "repeat":
                x = reindex(x, (*x.shape[:-1], 2 * x.shape[-1]), lambda *i: (*i[:-1], i[-1] // 2))
            case "flatten":
                x = reshape(x, [x.type.elements])
            case "gather":
                x = s.graph.add(Gather(axis), x, s.input(s.free(s.lanes), dtype=s.pick(I32, I64)))
            case "broadcast":
                x = broadcast_to(x, (3, *x.shape))
            case "finish":
                x = finished(s, x)
    return ew.cast(x, s.pick(dtype, F32))
