"""Which consecutive layers on a large image share a kernel, so that what passes between them never leaves the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.core.dtypes import F32
from tensorkiln.core.indexing import is_static
from tensorkiln.core.symbolic import highest, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Op
from tensorkiln.ops.analysis.flops import nominal_flops
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Pad
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool, Windowed

_FEW_CHANNELS = 8
"""A convolution of more is faster as Winograd's, which does not go row by row."""
_BANDS = 4
_LONGEST = 6
_FLOPS_PER_CYCLE = 30
_MOVING_CYCLES, _COPYING_CYCLES = 0.15, 0.05
"""For each byte of an image: what prefetching does not hide of its way through memory, and padding it."""
_CACHE_SHARE = 0.7


def layer_chains(epilogues: Mapping[Value, Sequence[Value]], cache_bytes: int) -> list[list[Value]]:
    """The groups of each chain from its first, by their results. `epilogues` has each anchor and what follows it."""
    runs: dict[Value, list[Sequence[Value]]] = {}
    for output, group in reversed(list(epilogues.items())):
        if cache_bytes and _is_layer(group[0]):
            source = _sole_source(group[0])
            follows = source in runs and all(isinstance(x.op, Elementwise) for x in epilogues[source][1:])
            runs[output] = [*(runs.pop(source) if source and follows else ()), group]
    parts = (part for run in runs.values() for part in _cheapest_cuts(run, cache_bytes))
    return [
        [group[-1] for group in part]
        for part in parts
        if len(part) > 1 and not is_band_pair([group[0].op for group in part])
    ]


def _cheapest_cuts(run: Sequence[Sequence[Value]], cache_bytes: int) -> list[Sequence[Sequence[Value]]]:
    """Of layers that each feed only the next."""
    best: list[tuple[float, list[Sequence[Sequence[Value]]]]] = [(0, [])]
    for stop in range(1, len(run) + 1):
        options = []
        for start in reversed(range(max(stop - _LONGEST, 0), stop)):
            cost, parts = best[start]
            options.append(
                (cost + _cycles([group[0] for group in run[start:stop]], cache_bytes), [*parts, run[start:stop]])
            )
        best.append(min(options, key=lambda option: option[0]))
    return best[-1][1]


def _is_layer(value: Value) -> bool:
    op = value.op
    if not isinstance(op, MatMul | Conv | Depthwise | Pool) or value.dtype != F32 or value.rank != 4:
        return False
    x, *weights = value.operands
    if not is_static(x.shape[1:]) or 0 in (*x.shape, *value.shape) or any(each.data is None for each in weights):
        return False
    if isinstance(op, MatMul):
        return weights[0].rank == 2
    is_direct = not isinstance(op, Conv) or (weights[0].shape[0] == 1 and highest(x.shape[-1]) < _FEW_CHANNELS)
    return is_direct and not op.window.has_wide_padding


def _sole_source(layer: Value) -> Value | None:
    """What the layer reads, perhaps padded, if nothing else does."""
    reader, x = layer, layer.operands[0]
    if isinstance(x.op, Pad) and isinstance(layer.op, Windowed) and list(x.users) == [layer]:
        reader, x = (x, x.operands[0]) if x.op.padding[0] == x.op.padding[-1] == (0, 0) else (layer, x)
    return x if list(x.users) == [reader] else None


def _image_bytes(value: Value) -> int:
    return highest(product(value.shape[1:])) * value.dtype.bytes


def _cycles(layers: Sequence[Value], cache_bytes: int) -> float:
    """What these cost as one kernel, beyond their own arithmetic: bringing the input, and repeating rows."""
    incoming = _image_bytes(layers[0].operands[0])
    moving = _MOVING_CYCLES * (incoming > cache_bytes) + _COPYING_CYCLES * isinstance(layers[0].op, Windowed)
    held, repeated = 0, 0.0
    for layer, overlap, kept in _rows_of(layers):
        x, *weights = layer.operands
        held += kept * _image_bytes(x) // highest(x.shape[1]) + sum(highest(each.type.bytes) for each in weights)
        repeated += highest(nominal_flops(layer)) / highest(layer.shape[0]) * _BANDS * overlap / highest(layer.shape[1])
    if len(layers) == 1 or is_band_pair([layer.op for layer in layers]):
        return incoming * moving
    is_large = any(_image_bytes(layer) > cache_bytes for layer in layers[:-1])
    return (
        incoming * moving + repeated / _FLOPS_PER_CYCLE if is_large and held <= _CACHE_SHARE * cache_bytes else math.inf
    )


def is_band_pair(ops: Sequence[Op]) -> bool:
    """A pointwise layer and the window after it have a family of their own, which can also divide the channels."""
    return len(ops) == 2 and isinstance(ops[0], MatMul) and isinstance(ops[1], Depthwise | Pool)


def _rows_of(layers: Sequence[Value]) -> Iterator[tuple[Value, int, int]]:
    """From the last layer: the rows of its result that two bands share, and those of its input that are kept."""
    overlap, kept = 0, 1
    for layer in reversed(layers):
        window = layer.op.window if isinstance(layer.op, Windowed) else None
        stride, reach = (window.strides[0], window.reach[0]) if window else (1, 1)
        kept = (kept - 1) * stride + reach
        yield layer, overlap, kept
        overlap = max((overlap - 1) * stride + reach, 0)
