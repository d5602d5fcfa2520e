"""What a file stores of a tensor: its elements, which may be packed or sparse, and its quantisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError, UnsupportedError
from tensorkiln.frontend.tflite.model import dtype_named
from tensorkiln.ops.composites.quantized.tensors import Encoding

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_MOST_DENSE_ELEMENTS = 1 << 28
"""Of a sparse tensor. A few bytes of a file can declare any number."""


def refuse_external() -> Array:
    raise UnsupportedError("weights in a file of their own are not implemented")


def elements(data: Array, type_name: str, shape: Sequence[int], sparsity: Any) -> Array:
    dtype, bits = dtype_named(type_name), _PACKED_BITS.get(type_name)
    if bits:
        shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        flat = ((data[:, None] << shifts).view(dtype.numpy) >> 8 - bits).ravel()
    else:
        flat = data[: data.size // dtype.bytes * dtype.bytes].view(dtype.numpy)
    if type_name == "bool":
        flat = data != 0
    if sparsity:
        return _dense(flat, shape, sparsity)
    count = math.prod(shape)
    if min(shape, default=0) < 0 or data.size != -(-count * (bits or 8 * dtype.bytes) // 8):
        raise DamagedModelError(f"it has {data.size} bytes for {type_name}{list(shape)}")
    aligned: Array = np.require(flat[:count], requirements="A")
    return aligned.reshape(shape)


def _dense(values: Array, shape: Sequence[int], sparsity: Any) -> Array:
    """The format is TACO's. Some axes are split into blocks, and each axis in turn is dense or a compressed row."""
    if math.prod(shape) > _MOST_DENSE_ELEMENTS:
        raise UnsupportedError(f"a sparse tensor may have at most 2^28 elements, unlike {list(shape)}")
    order, blocked, levels = (
        [] if each is None else list(each)
        for each in (sparsity.traversalOrder, sparsity.blockMap, sparsity.dimMetadata)
    )
    if sorted(order) != list(range(len(shape) + len(blocked))) or len(levels) != len(order):
        raise DamagedModelError("its sparse axes do not fit its shape")
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis in blocked:
        block = levels[order.index(len(sizes))].denseSize
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block

    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.arraySegments is None or level.arrayIndices is None:
            places = (places[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        vectors = level.arraySegments.values, level.arrayIndices.values
        ends, indices = (np.array(() if each is None else each, np.int64) for each in vectors)
        counts = np.diff(ends)
        if len(counts) != len(places) or counts.min(initial=0) < 0 or counts.sum() != len(indices):
            raise DamagedModelError("its sparse segments do not fit its indices")
        if ((indices < 0) | (indices >= sizes[axis])).any():
            raise DamagedModelError("one of its sparse indices is out of range")
        places = np.repeat(places, counts) + indices * strides[axis]
    if len(places) > len(values):
        raise DamagedModelError(f"it has {len(values)} values for {len(places)} sparse indices")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values[: len(places)]
    return dense.reshape(shape)


def encoding(quantization: Any, type_name: str, shape: Sequence[int]) -> Encoding:
    scales = quantization.scale
    zeros = np.zeros(1, np.int64) if quantization.zeroPoint is None else quantization.zeroPoint
    if len(scales) == 1:
        return _checked(type_name, scales.reshape(()), zeros[:1].reshape(()))
    # Old converters gave the bias of a depthwise layer the axis of its filters.
    axis = quantization.quantizedDimension if len(shape) > 1 else 0
    if not 0 <= axis < len(shape) or shape[axis] != len(scales) or len(zeros) not in (1, len(scales)):
        raise DamagedModelError(f"it has {len(scales)} scales for axis {axis} of {list(shape)}")
    along = [-1 if other == axis else 1 for other in range(len(shape))]
    return _checked(type_name, scales.reshape(along), zeros.reshape(along))


def block_encoding(details: Any, type_name: str, shape: Sequence[int], sibling: Callable[[int], Array]) -> Encoding:
    """The scales are another tensor, with one for each block along the last axis."""
    block = getattr(details, "blockSize", 0)
    if type(details).__name__ != "BlockwiseQuantizationT" or not shape or block < 1 or shape[-1] % block:
        raise UnsupportedError("of the other kinds of quantisation, only blocks along the last axis are implemented")

    def spread(numbers: Array) -> Array:
        return np.repeat(numbers.reshape(*shape[:-1], shape[-1] // block), block, -1)

    zeros = spread(sibling(details.zeroPoints)) if details.zeroPoints >= 0 else np.zeros(())
    return _checked(type_name, spread(sibling(details.scales).astype(np.float32)), zeros.astype(np.int64))


def _checked(type_name: str, scales: Array, zeros: Array) -> Encoding:
    dtype = dtype_named(type_name)
    if not np.isfinite(scales).all() or (scales.size == 1 and scales.item() < np.finfo(np.float32).tiny):
        raise DamagedModelError("its scale must be positive and finite")
    if zeros.min() < dtype.limits[0] or zeros.max() > dtype.limits[1]:
        raise DamagedModelError(f"its zero point does not fit {type_name}")
    return Encoding(dtype, scales, zeros)
