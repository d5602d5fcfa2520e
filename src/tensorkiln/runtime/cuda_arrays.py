"""Running a model for CUDA on arrays that are on the GPU already, by version 3 of the CUDA Array Interface."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, Self

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Manifest, Tensor, describe
from tensorkiln.runtime.native import Context, Shape

_ALIGNMENT = 16


@dataclass(frozen=True)
class _View:
    title: str
    address: int
    bytes: int
    shape: Shape
    is_writable: bool
    stream: int | None
    """Where its producer has work pending. The interface's numbers for the default streams are the driver's too."""

    @classmethod
    def of(cls, title: str, tensor: Tensor, value: object) -> Self:
        if (interface := _interface(value)) is None:
            raise InputError(f"{title} must be a CUDA array, as the others are, got {type(value).__name__}")
        shape, dtype, (address, is_read_only) = (
            (*interface["shape"],),
            np.dtype(interface["typestr"]),
            interface["data"],
        )
        if dtype.str != tensor.dtype.str:
            raise InputError(f"{title} must be {tensor}, got {describe(dtype, shape)}")
        dense = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        strides = zip(shape, interface.get("strides") or dense, dense, strict=True)
        is_dense = all(size == 1 or stride == wanted for size, stride, wanted in strides) and not interface.get("mask")
        size = math.prod(shape) * dtype.itemsize
        if size and (not is_dense or address % _ALIGNMENT):
            raise InputError(f"{title} must be contiguous, and start on a multiple of {_ALIGNMENT} bytes")
        return cls(title, address, size, shape, not is_read_only, interface.get("stream"))

    def overlaps(self, other: Self) -> bool:
        return max(self.address, other.address) < min(self.address + self.bytes, other.address + other.bytes)


def _interface(value: object) -> Mapping[str, Any] | None:
    try:
        return getattr(value, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError) as error:  # PyTorch's, for a tensor that needs a gradient
        raise InputError(f"cannot use a {type(value).__name__} on the GPU: {error}") from error


def are_among(inputs: Sequence[object], out: object) -> bool:
    return any(map(_interface, (*inputs, *(out.values() if isinstance(out, Mapping) else ()))))


def run(context: Context, manifest: Manifest, values: Sequence[object], out: Mapping[str, Array] | None) -> list[Array]:
    if not isinstance(out, Mapping) or out.keys() != {tensor.name for tensor in manifest.outputs}:
        raise InputError(f"with CUDA arrays, out must give one for each of {arguments.list_tensors(manifest.outputs)}")
    inputs = [_View.of(f"input {t.name!r}", t, value) for t, value in zip(manifest.inputs, values, strict=True)]
    outputs = [_View.of(f"out[{t.name!r}]", t, out[t.name]) for t in manifest.outputs]
    if (shapes := [view.shape for view in inputs]) != context.input_shapes:
        context.prepare(shapes, arguments.bind_dimensions(manifest.dimensions, manifest.inputs, shapes))

    for tensor, view, shape in zip(manifest.outputs, outputs, context.output_shapes, strict=True):
        if view.shape != shape:
            wanted, got = describe(tensor.dtype, shape), describe(tensor.dtype, view.shape)
            raise InputError(f"{view.title} must be {wanted}, got {got}")
        if not view.is_writable:
            raise InputError(f"{view.title} must be writable")
    for first, second in (*combinations(outputs, 2), *product(inputs, outputs)):
        if first.overlaps(second):
            raise InputError(f"{first.title} and {second.title} overlap")
    streams = {view.stream for view in (*inputs, *outputs) if view.stream is not None}
    if len(streams) > 1:
        raise InputError("the CUDA arrays must all be of one stream")
    context.run_on_device(
        [view.address for view in inputs], [view.address for view in outputs], min(streams, default=0)
    )
    return [out[tensor.name] for tensor in manifest.outputs]
