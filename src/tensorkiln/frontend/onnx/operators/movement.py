"""The operators that rearrange or pick elements."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Literal

from tensorkiln.core.dtypes import I32, I64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, at_most, ceil_div, maximum, minimum, product
from tensorkiln.frontend.onnx.registry import Ints, IsItOne, Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.analysis.measured import elements_of, measured_shape, measured_size
from tensorkiln.ops.composites import grids, indexing, shaping
from tensorkiln.ops.primitives import movement, reindex
from tensorkiln.ops.primitives.elementwise import bit_or, cast, equal, where
from tensorkiln.ops.primitives.primitive import normalize_axes, normalize_axis


@translates("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: bool = False) -> Value:
    if not shape.dtype.is_integer:
        raise ModelError(f"'shape' must hold integers, not {shape.type}")
    sizes = measured_shape(x, shape, zero_copies=not allowzero)
    if not allowzero and 0 in sizes[x.rank :]:
        raise ModelError(f"a 0 in {list(sizes)} stands for an axis that {x.type} does not have")
    return shaping.reshape_inferring(x, sizes)


@translates("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    split = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return reindex.reshape(x, (product(x.shape[:split]), product(x.shape[split:])))


@translates(
    "Squeeze", limits="Without axes, what follows is compiled for a symbolic size being 1, and for it not being."
)
def squeeze(x: Value, axes: Ints | None = None, *, node: Node) -> Value:
    if axes is not None:
        return shaping.squeeze(x, normalize_axes(axes, x.rank))
    for size in x.shape:
        if size not in node.assumed and not (isinstance(size, int) or at_most(2, size)):
            raise IsItOne(size)
        if node.assumed.get(size) is False:
            message = f"without axes it needs {size} not to be 1; fix that dimension with shapes="
            x.graph.require(maximum(size - 2, -size), message)
    return shaping.squeeze(x, [axis for axis, size in enumerate(x.shape) if node.assumed.get(size, size == 1)])


@translates("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return shaping.unsqueeze(x, normalize_axes(axes, x.rank + len(axes)))


@translates("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return reindex.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@translates("Expand", 8)
def expand(x: Value, shape: Shape) -> Value:
    shaping.require_sizes(x.graph, shape)
    return reindex.broadcast_to(x, shape)


@translates("Tile")
def tile(x: Value, repeats: Shape) -> Value:
    return shaping.tile(x, repeats)


@translates("Concat")
def concat(*parts: Value, axis: int) -> Value:
    # Old exports start a list with an empty tensor of any shape, and ONNX Runtime passes over it.
    filled = [part for part in parts if set(part.shape) != {0}] or parts
    return movement.concat(filled, normalize_axis(axis, filled[0].rank))


@translates("Split")
def split(
    x: Value, split: Shape | None = None, *, node: Node, axis: int = 0, num_outputs: int | None = None
) -> Sequence[Value]:
    axis, count = normalize_axis(axis, x.rank), num_outputs or node.outputs
    if not split:
        each = ceil_div(x.shape[axis], count) if num_outputs else x.shape[axis] // count
        last = x.shape[axis] - each * (count - 1) if num_outputs else each
        split = (*[each] * (node.outputs - 1), last)
    if len(split) != node.outputs or count != node.outputs:
        raise ModelError(f"it has {node.outputs} outputs for {num_outputs or len(split)} parts")
    return shaping.split(x, axis, split)


@translates("Slice")
def slice_(x: Value, starts: Shape, ends: Shape, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    chosen = normalize_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(chosen) == len(steps):
        raise ModelError("starts, ends, axes and steps must have the same length")
    for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
        x = shaping.clamped_slice(x, axis, start, end, step)
    return x


@translates("Slice", 10)
def slice_by_inputs(x: Value, starts: Value, ends: Value, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    # Bounds that were themselves sliced out in the run have no fixed length. The run checks the one that they get.
    lengths = [*(len(given) for given in (axes, steps) if given), starts.type.elements, ends.type.elements]
    count = next((length for length in lengths if isinstance(length, int)), 1)

    def bounds(vector: Value) -> list[Size | Value]:
        if not vector.dtype.is_integer:
            raise ModelError(f"starts and ends must hold integers, not {vector.type}")
        return elements_of(vector if isinstance(vector.type.elements, int) else reindex.reshape(vector, (count,)))

    stops = map(_stop_of_slice, bounds(ends), chain(steps or (), repeat(1)))
    firsts, lasts = (tuple(measured_size(bound, "size") for bound in each) for each in (bounds(starts), stops))
    return slice_(x, firsts, lasts, axes, steps)


def _stop_of_slice(end: Size | Value, step: int) -> Size | Value:
    """ONNX Runtime takes the largest int32 or int64 for the far end of an axis even in a slice that goes backwards."""
    far_ends, before_start = (int(I32.limits[1]), int(I64.limits[1])), int(I64.limits[0])
    if step > 0:
        return end
    if isinstance(end, Value):
        return where(bit_or(*(equal(end, far) for far in far_ends)), before_start, end)
    return before_start if end in far_ends else end


@translates("Pad")
def pad_by_attributes(x: Value, *, pads: Ints, mode: shaping.PadMode = "constant", value: float = 0.0) -> Value:
    return pad(x, pads, x.graph.constant(value, x.dtype), mode=mode)


@translates("Pad", 11)
def pad(
    x: Value, pads: Shape, fill: Value | None = None, axes: Ints | None = None, *, mode: shaping.PadMode = "constant"
) -> Value:
    chosen = range(x.rank) if axes is None else normalize_axes(axes, x.rank)
    if len(pads) != 2 * len(chosen):
        raise ModelError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(pads)}")
    amounts = {axis: (pads[n], pads[n + len(chosen)]) for n, axis in enumerate(chosen)}
    scalar = 0 if fill is None or fill.type.elements == 0 else reindex.reshape(fill, ())
    return shaping.pad_or_crop(x, [amounts.get(axis, (0, 0)) for axis in range(x.rank)], mode, scalar)


@translates("CenterCropPad", 18)
def center_crop_pad(x: Value, shape: Shape, *, axes: Ints | None = None) -> Value:
    padding: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, size in zip(range(x.rank) if axes is None else normalize_axes(axes, x.rank), shape, strict=True):
        growth = size - x.shape[axis]
        before = maximum(growth, 0) // 2 - (-minimum(growth, 0)) // 2
        padding[axis] = (before, growth - before)
    return shaping.pad_or_crop(x, padding)


@translates("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    return shaping.depth_to_space(x, blocksize, channel_major=mode == "CRD")


@translates("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    return shaping.space_to_depth(x, blocksize, channel_major=mode == "CRD")


@translates("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take(x, indices, normalize_axis(axis, x.rank))


@translates("GatherElements", 11)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take_along_axis(x, indices, normalize_axis(axis, x.rank))


@translates("GatherND", 11)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.take_by_coordinates(x, indices, batch_dims)


@translates("ReverseSequence", 10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return indexing.reverse_prefixes(x, lengths, *normalize_axes((batch_axis, time_axis), x.rank))


@translates("Trilu", 14)
def trilu(x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    return grids.triangle(x, 0 if k is None else reindex.reshape(k, ()), upper)


@translates("OneHot", 9)
def one_hot(indices: Value, depth: Value, values: Value, *, node: Node, axis: int = -1) -> Value:
    classes = node.graph.measure(reindex.reshape(cast(depth, I64), ()), "classes")
    off, on = (reindex.reshape(part, ()) for part in shaping.split(values, 0, (1, 1)))
    axis = normalize_axis(axis, indices.rank + 1)
    return where(indexing.one_hot(indices, classes, axis, wrap=node.opset >= 11), on, off)
