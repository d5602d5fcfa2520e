"""Rearrangements of a tensor, built from index maps and padding. Sizes and amounts may be symbolic."""

from collections.abc import Collection, Sequence
from functools import reduce
from itertools import accumulate
from typing import Literal, TypeAlias

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, at_most, ceil_div, maximum, minimum, product
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.primitives.movement import pad
from tensorkiln.ops.primitives.reindex import reindex, reshape, respell, slice_axis, transpose

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


def require_sizes(graph: Graph, shape: Sequence[Size]) -> None:
    for size in shape:
        graph.require(size, f"the sizes {list(shape)} must not be negative")


def reshape_inferring(x: Value, shape: Sequence[Size]) -> Value:
    """One size may be -1, for whatever is left."""
    given = [size for size in shape if size != -1]
    require_sizes(x.graph, given)
    if len(given) == len(shape):
        return reshape(x, shape)
    if len(given) < len(shape) - 1 or 0 in given:
        raise ModelError(f"the -1 in {list(shape)} could stand for any size")
    # Cancelling whole axes first spares the algebra a division of polynomials.
    unmatched, divisors = list(x.shape), []
    for size in given:
        if size in unmatched:
            unmatched.remove(size)
        else:
            divisors.append(size)
    rest = product(unmatched) // product(divisors)
    if isinstance(rest, int) and isinstance(x.type.elements, int) and rest * product(given) != x.type.elements:
        raise ModelError(f"cannot reshape {x.type} to {list(shape)}")
    return reshape(x, [rest if size == -1 else size for size in shape])


def squeeze(x: Value, axes: Collection[int]) -> Value:
    for axis in axes:
        x.graph.require_equal(x.shape[axis], 1, f"axis {axis} of {x.type} must have size 1")
    x = respell(x, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def unsqueeze(x: Value, axes: Collection[int]) -> Value:
    """The axes count in the result."""
    sizes = iter(x.shape)
    return reshape(x, [1 if axis in axes else next(sizes) for axis in range(x.rank + len(axes))])


def along_axis(vector: Value, x: Value, axis: int) -> Value:
    """A vector with an element for each position on an axis of `x`, shaped to broadcast with it."""
    message = f"{vector.type} must be a vector of {x.shape[axis]} elements"
    if vector.rank != 1:
        raise ModelError(message)
    x.graph.require_equal(vector.shape[0], x.shape[axis], message)
    return reshape(respell(vector, x.shape[axis : axis + 1]), (x.shape[axis], *[1] * (x.rank - axis - 1)))


def tile(x: Value, repeats: Sequence[Size]) -> Value:
    if len(repeats) != x.rank:
        raise ModelError(f"{x.type} needs {x.rank} repeat counts, not {len(repeats)}")
    require_sizes(x.graph, repeats)
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return reindex(x, shape, lambda *i: [at % size for at, size in zip(i, x.shape, strict=True)])


def split(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    require_sizes(x.graph, lengths)
    x.graph.require_equal(sum(lengths), x.shape[axis], f"cannot split axis {axis} of {x.type} into {list(lengths)}")
    return [slice_axis(x, axis, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


def unstack(x: Value, axis: int, count: int) -> list[Value]:
    return [squeeze(part, [axis]) for part in split(x, axis, [1] * count)]


def from_either_end(position: Size, length: Size) -> Size:
    """A negative position counts from the end."""
    return position + length * minimum(maximum(-position, 0), 1)


def clamped_slice(x: Value, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
    """Bounds count from the end if they are negative, and are then moved into the axis."""
    if step == 0:
        raise ModelError("the step of a slice must not be zero")
    length = x.shape[axis]

    def position(bound: Size) -> Size:
        # Exporters write "to the end" as a huge number, which the bounds of a product of sizes would not rule out.
        if isinstance(bound, int) and abs(bound) >= LARGEST_DIMENSION and not isinstance(length, int):
            return length if bound > 0 else -1
        return from_either_end(bound, length)

    # The slice covers what two intervals share. As the least of the distances between their ends, its length has tight
    # bounds, and names `length` once where the ends are fixed: `x[-1:]` has `min(1, length)` elements.
    if step > 0:
        begin, low, high = maximum(position(start), 0), position(start), position(stop)
    else:
        first = maximum(position(start), 0)
        begin, low, high = minimum(first, length - 1), position(stop) + 1, first + 1
    covered = reduce(minimum, (high - low, high, length - low, length))
    count = ceil_div(maximum(covered, 0), abs(step))
    return slice_axis(x, axis, begin, count, 1 if at_most(count, 1) else step)


def pad_or_crop(
    x: Value,
    padding: Sequence[tuple[Size, Size]],
    mode: PadMode | Literal["symmetric"] = "constant",
    fill: Value | float = 0,
) -> Value:
    """Negative amounts crop. What is cropped is not reflected or repeated."""
    shape = [before + size + after for size, (before, after) in zip(x.shape, padding, strict=True)]
    require_sizes(x.graph, shape)
    added = [(maximum(before, 0), maximum(after, 0)) for before, after in padding]
    if mode == "constant":
        starts = [maximum(-before, 0) for before, _ in padding]
        return reindex(pad(x, added, fill), shape, lambda *i: [at + start for at, start in zip(i, starts, strict=True)])
    for axis, (before, after) in enumerate(padding):
        length = x.shape[axis] + minimum(before, 0) + minimum(after, 0)
        x.graph.require(length, f"cannot crop {-before} and {-after} from axis {axis} of {x.type}")
        x = slice_axis(x, axis, maximum(-before, 0), length)
    for size, amounts in zip(x.shape, added, strict=True):
        x.graph.require(size - minimum(sum(amounts), 1), f"cannot repeat the elements of an empty axis of {x.type}")

    def source(at: Size, size: Size, amounts: tuple[Size, Size]) -> Size:
        at -= amounts[0]
        if amounts == (0, 0):
            return at
        if mode == "edge":
            return minimum(maximum(at, 0), size - 1)
        if mode == "wrap":
            return at % size
        if mode == "symmetric":
            at = at if at_most(maximum(*amounts), size) else at % (2 * size)
            return minimum(maximum(at, -1 - at), 2 * size - 1 - at)
        period = maximum(2 * size - 2, 1)
        if not at_most(maximum(*amounts), size - 1):
            at %= period
        return minimum(maximum(at, -at), 2 * size - 2 - at)

    return reindex(x, shape, lambda *i: list(map(source, i, x.shape, added)))


def depth_to_space(x: Value, block: int, channel_major: bool) -> Value:
    """On `[batch, channels, height, width]`. With `channel_major`, the channels of one block are adjacent."""
    batch, depth, height, width = _image_shape(x, block)
    channels = depth // block**2
    split_depth = (channels, block, block) if channel_major else (block, block, channels)
    blocks = reshape(x, (batch, *split_depth, height, width))
    order = (0, 1, 4, 2, 5, 3) if channel_major else (0, 3, 4, 1, 5, 2)
    return reshape(transpose(blocks, order), (batch, channels, height * block, width * block))


def space_to_depth(x: Value, block: int, channel_major: bool) -> Value:
    """The inverse of `depth_to_space`."""
    batch, channels, height, width = _image_shape(x, block)
    blocks = reshape(x, (batch, channels, height // block, block, width // block, block))
    order = (0, 1, 3, 5, 2, 4) if channel_major else (0, 3, 5, 1, 2, 4)
    return reshape(transpose(blocks, order), (batch, channels * block**2, height // block, width // block))


def _image_shape(x: Value, block: int) -> Sequence[Size]:
    if x.rank != 4 or block < 1:
        raise ModelError(f"it needs a tensor of rank 4 and a positive block size, not {x.type} and {block}")
    return x.shape
