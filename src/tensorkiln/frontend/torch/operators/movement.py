"""The operators that rearrange elements."""

from collections.abc import Sequence
from functools import partial

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Size, at_most, maximum, minimum
from tensorkiln.frontend.torch.registry import Ints, Node, Sizes, axis_of, translates
from tensorkiln.frontend.torch.scalars import Operand, as_value
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import grids, shaping
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.narrow import Narrow
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import movement
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reindex import broadcast_to, reindex, reshape, slice_axis, transpose, with_rank

moves = partial(translates, narrow=Narrow.MOVED)

moves("view", "_unsafe_view")(shaping.reshape_inferring)
moves("permute")(lambda x, dims: transpose(x, [axis_of(x, dim) for dim in dims]))
moves("unsqueeze")(lambda x, dim: shaping.unsqueeze(x, [normalize_axis(dim, x.rank + 1)]))
moves("repeat")(lambda x, repeats: shaping.tile(with_rank(x, len(repeats)), repeats))
moves("split_with_sizes")(lambda x, lengths, dim: shaping.split(x, axis_of(x, dim), lengths))


@moves("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(x: Value, dims: Ints | int | None = None, *, node: Node) -> Value:
    """The axes that go are those that went in the export, whatever `shapes` has made of the others."""
    named = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [axis_of(x, dim) for dim in named] if x.rank else []
    traced = node.example_of(0).shape
    ones = [axis for axis in axes if isinstance(traced[axis], int) and traced[axis] == 1]
    for size in (x.shape[axis] for axis in axes if axis not in ones):
        x.graph.require(maximum(size - 2, -size), f"a size of 1 would change the rank, so {size} must not be 1")
    return shaping.squeeze(x, ones)


@moves("expand")
def expand(x: Value, sizes: Sizes) -> Value:
    shape = [own if size == -1 else size for own, size in zip(with_rank(x, len(sizes)).shape, sizes, strict=True)]
    shaping.require_sizes(x.graph, shape)
    return broadcast_to(x, shape)


@moves("cat")
def concatenate(parts: Sequence[Value], dim: int, *, node: Node) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    parts = [part for part in parts if part.shape != (0,)] or parts
    is_mixed = len({part.dtype for part in parts}) > 1
    return movement.concat([node.promoted(part) if is_mixed else part for part in parts], axis_of(parts[0], dim))


@moves("slice.Tensor")
def slice_(x: Value, dim: int, start: Size | None, stop: Size | None, step: Size) -> Value:
    if not isinstance(step, int):
        raise UnsupportedError(f"the step of a slice must be fixed, not {step}")
    return shaping.clamped_slice(x, axis_of(x, dim), start or 0, LARGEST_DIMENSION if stop is None else stop, step)


@moves("select.int")
def select(x: Value, dim: int, index: Size) -> Value:
    return take(x, x.graph.sizes(index), axis_of(x, dim))


@moves("slice_scatter")
def replace_slice(x: Value, new: Value, dim: int, start: Size | None, stop: Size | None, step: int) -> Value:
    axis, new = axis_of(x, dim), convert(new, x.dtype)
    length, count = x.shape[axis], new.shape[axis]
    first = minimum(maximum(shaping.from_either_end(start or 0, length), 0), length)
    if step == 1 or at_most(count, 1):
        after = slice_axis(x, axis, first + count, length - first - count)
        return movement.concat([slice_axis(x, axis, 0, first), new, after], axis)

    def source(*i: Size) -> Sequence[Size]:
        # The old elements come first, and then the new ones.
        number, is_off = (i[axis] - first) // step, minimum((i[axis] - first) % step, 1)
        is_old = maximum(is_off, minimum(maximum(maximum(-number, number - count + 1), 0), 1))
        return (*i[:axis], is_old * i[axis] + (1 - is_old) * (length + number), *i[axis + 1 :])

    return reindex(movement.concat([x, new], axis), x.shape, source)


@moves("select_scatter")
def replace_element(x: Value, new: Value, dim: int, index: Size) -> Value:
    length = x.shape[axis_of(x, dim)]
    x.graph.require(minimum(length + index, length - 1 - index), f"index {index} is out of range for size {length}")
    return replace_slice(x, shaping.unsqueeze(new, [axis_of(x, dim)]), dim, index, None, 1)


@moves("flip")
def flip(x: Value, dims: Ints) -> Value:
    axes = {axis_of(x, dim) for dim in dims}
    return reindex(x, x.shape, lambda *i: [x.shape[n] - 1 - at if n in axes else at for n, at in enumerate(i)])


@moves("roll")
def roll(x: Value, shifts: Sizes, dims: Ints) -> Value:
    if not dims:
        return reshape(roll(reshape(x, (x.type.elements,)), shifts, [0]), x.shape)
    moved: list[Size] = [0] * x.rank
    for shift, dim in zip(shifts, dims, strict=True):
        moved[axis_of(x, dim)] += shift
    return reindex(x, x.shape, lambda *i: [(at - by) % size for at, by, size in zip(i, moved, x.shape, strict=True)])


@moves("diagonal")
def diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    rows, columns = axis_of(x, first), axis_of(x, second)
    x = transpose(x, [*(axis for axis in range(x.rank) if axis not in (rows, columns)), rows, columns])
    top, left = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(x.shape[-2] - top, x.shape[-1] - left), 0)
    return reindex(x, (*x.shape[:-2], length), lambda *i: (*i[:-1], i[-1] + top, i[-1] + left))


@moves("diagonal_scatter")
def replace_diagonal(x: Value, new: Value, offset: int, first: int, second: int) -> Value:
    rows, columns = axis_of(x, first), axis_of(x, second)
    if new.type.elements == 0:
        return x

    def source(*i: Size) -> Sequence[Size]:
        along = minimum(maximum(i[rows] - max(-offset, 0), 0), new.shape[-1] - 1)
        return (*(at for axis, at in enumerate(i) if axis not in (rows, columns)), along)

    row, column = (grids.positions(x.graph, x.shape[axis], axis, x.rank) for axis in (rows, columns))
    return ew.where(ew.equal(ew.subtract(column, row), offset), reindex(convert(new, x.dtype), x.shape, source), x)


@moves("unfold")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return broadcast_to(x, (size,))
    axis = axis_of(x, dim)
    x.graph.require(x.shape[axis] - size, f"axis {axis} of {x.type} must have at least {size} elements")
    shape = (*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size)
    return reindex(x, shape, lambda *i: (*i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1]))


def _pad(mode: shaping.PadMode, x: Value, amounts: Sizes, fill: Operand | None = None) -> Value:
    """The amounts come in pairs, from the last axis backwards."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    padding = [*[(0, 0)] * (x.rank - len(pairs)), *reversed(pairs)]
    return shaping.pad_or_crop(x, padding, mode, as_value(x.graph, fill or 0, x.dtype))


_PAD_MODES: dict[str, shaping.PadMode] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
moves("pad")(lambda x, amounts, mode, fill: _pad(_PAD_MODES[mode], x, amounts, fill))
moves("constant_pad_nd")(partial(_pad, "constant"))
moves("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(partial(_pad, "reflect"))
moves("replication_pad1d", "replication_pad2d", "replication_pad3d")(partial(_pad, "edge"))

translates("tril")(lambda x, offset: grids.triangle(x, x.graph.sizes(offset), upper=False))
translates("triu")(lambda x, offset: grids.triangle(x, x.graph.sizes(offset), upper=True))
