"""The operators that rearrange elements, or make tensors from shapes."""

from collections.abc import Sequence
from itertools import chain

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import U8
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, maximum, minimum, product
from tensorkiln.frontend.tflite.operators.activations import activated
from tensorkiln.frontend.tflite.operators.layers import require_rank
from tensorkiln.frontend.tflite.registry import Ints, Node, Operand, levels, on_levels, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.analysis.measured import measured_range, measured_shape
from tensorkiln.ops.composites import grids, shaping
from tensorkiln.ops.composites.quantized.arithmetic import rescaled_in_float
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.primitives import movement, reindex
from tensorkiln.ops.primitives.primitive import normalize_axes, normalize_axis


@translates("SHAPE", moves=True)
def shape_of(x: Value, *, node: Node) -> Value:
    return x.graph.sizes(x.shape, node.dtype)


@translates("RANK", moves=True)
def rank_of(x: Value, *, node: Node) -> Value:
    return x.graph.sizes(x.rank, node.dtype)


@translates("BROADCAST_ARGS")
def broadcast_shapes(a: Shape, b: Shape, *, node: Node) -> Value:
    return node.graph.sizes(reindex.broadcast_shapes(node.graph, a, b), node.dtype)


@translates("FILL", moves=True)
def fill(shape: Shape, element: Value) -> Value:
    return grids.full(reindex.reshape(element, ()), shape)


@translates("ZEROS_LIKE", moves=True)
def zeros_like(x: Value) -> Value:
    return grids.full(x.graph.constant(0, x.dtype), x.shape)


@translates("RANGE")
def range_(start: Value, stop: Value, step: Value) -> Value:
    first, last = start.known_sizes, stop.known_sizes
    if first is None or last is None or step.scalar is None:
        return measured_range(start, stop, step)
    return grids.arange(start.graph, first.item(), last.item(), step.scalar, start.dtype)


@translates("RESHAPE", moves=True)
def reshape(x: Value, shape: Value | None = None, *, new_shape: Ints = ()) -> Value:
    if shape is not None and shape.rank == 1 and shape.dtype.is_integer:
        return shaping.reshape_inferring(x, measured_shape(x, shape, zero_copies=False))
    return shaping.reshape_inferring(x, () if new_shape == (0,) else new_shape)  # Old converters wrote a scalar so.


@translates("SQUEEZE", moves=True, limits="Without axes, it keeps those whose sizes are symbolic.")
def squeeze(x: Value, *, squeeze_dims: Ints = ()) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return shaping.squeeze(x, {normalize_axis(axis, x.rank) for axis in squeeze_dims} or ones)


@translates("EXPAND_DIMS", moves=True)
def expand_dims(x: Value, axis: int) -> Value:
    return shaping.unsqueeze(x, [normalize_axis(axis, x.rank + 1)])


@translates("TRANSPOSE", moves=True)
def transpose(x: Value, order: Ints) -> Value:
    return reindex.transpose(x, normalize_axes(order, x.rank))


@translates("BROADCAST_TO", moves=True)
def broadcast_to(x: Value, shape: Shape) -> Value:
    shaping.require_sizes(x.graph, shape)
    return reindex.broadcast_to(x, shape)


@translates("TILE", moves=True)
def tile(x: Value, repeats: Shape) -> Value:
    return shaping.tile(x, repeats)


@translates("REVERSE_V2", moves=True)
def reverse(x: Value, axes: Ints) -> Value:
    for axis in normalize_axes(axes, x.rank):
        x = reindex.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@translates("CONCATENATION", moves=True)
def concatenate(*parts: Value, axis: int = 0, fused_activation_function: str = "NONE") -> Value:
    if not parts[0].rank:
        return pack(*parts)
    return activated(movement.concat(parts, normalize_axis(axis, parts[0].rank)), fused_activation_function)


@on_levels("CONCATENATION")
def concatenate_levels(*parts: Operand, node: Node, axis: int = 0) -> Value:
    """Only in uint8 may the parts have encodings of their own."""
    alike = (
        rescaled_in_float(x, node.encoding) if isinstance(x, Quantized) and node.dtype == U8 else levels(x)
        for x in parts
    )
    return concatenate(*alike, axis=axis)


@translates("PACK", moves=True)
def pack(*parts: Value, axis: int = 0) -> Value:
    axis = normalize_axis(axis, parts[0].rank + 1)
    if any(part.rank != parts[0].rank for part in parts):
        raise ModelError("its inputs must have one shape")
    return movement.concat([shaping.unsqueeze(part, [axis]) for part in parts], axis)


@translates("UNPACK", moves=True)
def unpack(x: Value, *, node: Node, axis: int = 0) -> Sequence[Value]:
    return shaping.unstack(x, normalize_axis(axis, x.rank), len(node.operator.outputs))


@translates("SPLIT", moves=True)
def split(axis: int, x: Value, *, node: Node) -> Sequence[Value]:
    axis, count = normalize_axis(axis, x.rank), len(node.operator.outputs)
    return shaping.split(x, axis, [x.shape[axis] // count] * count)


@translates("SPLIT_V", moves=True)
def split_unevenly(x: Value, lengths: Shape, axis: int) -> Sequence[Value]:
    axis = normalize_axis(axis, x.rank)
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return shaping.split(x, axis, [rest if length == -1 else length for length in lengths])


@translates("SLICE", moves=True)
def slice_(x: Value, starts: Shape, lengths: Shape) -> Value:
    """A length of -1 reaches to the end."""
    for axis, (size, start, length) in enumerate(zip(x.shape, starts, lengths, strict=True)):
        length += (size - start + 1) * minimum(maximum(-length, 0), 1)
        for margin in (start, length, size - start - length):
            x.graph.require(margin, f"the slice does not lie inside axis {axis} of {x.type}")
        x = reindex.slice_axis(x, axis, start, length)
    return x


@translates("STRIDED_SLICE", moves=True)
def strided_slice(
    x: Value,
    starts: Shape,
    stops: Shape,
    steps: Ints,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """Python's indexing. Each mask has a bit for each entry of the index. With `offset`, the stops are lengths."""
    axis = 0
    for entry, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << entry
        if ellipsis_mask & bit:
            axis = x.rank - sum(not new_axis_mask >> later & 1 for later in range(entry + 1, len(starts)))
        elif new_axis_mask & bit:
            x, axis = shaping.unsqueeze(x, [normalize_axis(axis, x.rank + 1)]), axis + 1
        elif shrink_axis_mask & bit:
            at = 0 if begin_mask & bit else shaping.from_either_end(start, x.shape[axis])
            for margin in (at, x.shape[axis] - 1 - at):
                x.graph.require(margin, f"an index is out of range for axis {axis} of {x.type}")
            x = shaping.squeeze(reindex.slice_axis(x, axis, at, 1), [axis])
        else:
            far = LARGEST_DIMENSION if step > 0 else -LARGEST_DIMENSION
            start = (0 if step > 0 else -1) if begin_mask & bit else start
            stop = far if end_mask & bit else stop + start * offset
            x, axis = shaping.clamped_slice(x, normalize_axis(axis, x.rank), start, stop, step), axis + 1
    return x


def _pairs(amounts: Shape, count: int) -> list[tuple[Size, Size]]:
    if len(amounts) != 2 * count:
        raise ModelError(f"{count} axes need {2 * count} amounts, not {len(amounts)}")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _zero_of(x: Operand) -> int:
    return x.encoding.zero if isinstance(x, Quantized) else 0


@translates("PAD", "PADV2", moves=True)
def pad(x: Operand, amounts: Shape, element: Value | None = None) -> Value:
    shaping.require_sizes(levels(x).graph, amounts)
    filling = _zero_of(x) if element is None else reindex.reshape(element, ())
    return movement.pad(levels(x), _pairs(amounts, levels(x).rank), filling)


@translates("MIRROR_PAD", moves=True)
def mirror_pad(x: Value, amounts: Shape, *, mode: str = "REFLECT") -> Value:
    shaping.require_sizes(x.graph, amounts)
    return shaping.pad_or_crop(x, _pairs(amounts, x.rank), "reflect" if mode == "REFLECT" else "symmetric")


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", moves=True)
def between_depth_and_space(x: Value, *, node: Node, block_size: int) -> Value:
    require_rank(4, x)
    move = shaping.depth_to_space if node.operator.kind == "DEPTH_TO_SPACE" else shaping.space_to_depth
    return reindex.move_axis(move(reindex.move_axis(x, 3, 1), block_size, False), 1, 3)


@translates("SPACE_TO_BATCH_ND", moves=True)
def space_to_batch(x: Operand, block: Ints, amounts: Shape) -> Value:
    count = len(block)
    padded = pad(x, (0, 0, *amounts, *[0, 0] * (levels(x).rank - 1 - count)))
    batch, space, rest = padded.shape[0], padded.shape[1 : 1 + count], padded.shape[1 + count :]
    coarse = [length // step for length, step in zip(space, block, strict=True)]
    blocks = shaping.reshape_inferring(padded, (batch, *chain(*zip(coarse, block, strict=True)), *rest))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, blocks.rank))
    return reindex.reshape(reindex.transpose(blocks, order), (batch * product(block), *coarse, *rest))


@translates("BATCH_TO_SPACE_ND", moves=True)
def batch_to_space(x: Value, block: Ints, crops: Shape) -> Value:
    count = len(block)
    batch, coarse, rest = x.shape[0] // product(block), x.shape[1 : 1 + count], x.shape[1 + count :]
    blocks = shaping.reshape_inferring(x, (*block, batch, *coarse, *rest))
    order = (count, *chain(*((count + 1 + n, n) for n in range(count))), *range(2 * count + 1, blocks.rank))
    space = [length * step for length, step in zip(coarse, block, strict=True)]
    whole = reindex.reshape(reindex.transpose(blocks, order), (batch, *space, *rest))
    cropping = [(-before, -after) for before, after in _pairs(crops, count)]
    return shaping.pad_or_crop(whole, [(0, 0), *cropping, *[(0, 0)] * len(rest)])


@translates("DILATE", moves=True)
def dilate(x: Value, steps: Ints, element: Value) -> Value:
    shaping.require_sizes(x.graph, [step - 1 for step in steps])
    gaps = [pair for step in steps for pair in ((0, 0), (0, step - 1))]
    spaced = movement.pad(shaping.unsqueeze(x, range(1, 2 * x.rank, 2)), gaps, reindex.reshape(element, ()))
    whole = reindex.reshape(spaced, [size * step for size, step in zip(x.shape, steps, strict=True)])
    return shaping.pad_or_crop(whole, [(0, 1 - step) for step in steps])
