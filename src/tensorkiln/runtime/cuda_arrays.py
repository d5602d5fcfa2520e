"""Running a model for CUDA on arrays that are on the GPU already, by version 3 of the CUDA Array Interface."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Manifest, Shape, Tensor, describe
from tensorkiln.runtime.native import NativeContext

_ALIGNMENT = 16
_Interface: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class _View:
    title: str
    address: int
    bytes: int
    shape: Shape
    is_writable: bool
    stream: int | None
    """Where its producer has work pending. The interface's numbers for the default streams are the driver's too."""
    room: int | None
    """For a cache, the size on its axis of the array that it starts. None if its strides do not say."""

    @classmethod
    def of(
        cls, title: str, tensor: Tensor, value: object, interface: _Interface | None, growing_axis: int | None
    ) -> Self:
        if interface is None:
            raise InputError(f"{title} must be a CUDA array, as the others are, got {type(value).__name__}")
        shape, (address, is_read_only), item = (*interface["shape"],), interface["data"], tensor.dtype.itemsize
        if not _is_type(interface["typestr"], tensor.dtype) or len(shape) != len(tensor.shape):
            raise InputError(f"{title} must be {tensor}, got {_name_of(interface['typestr'])}{list(shape)}")
        if not math.prod(shape):
            return cls(title, address, 0, shape, not is_read_only, interface.get("stream"), None)

        dense = _dense_strides(shape, item)
        strides, room = interface.get("strides") or dense, None
        if growing_axis is not None and (outer := [n for n, size in enumerate(shape[:growing_axis]) if size > 1]):
            room = max(strides[outer[-1]] // dense[growing_axis], shape[growing_axis])
            dense = _dense_strides(_with_size(shape, growing_axis, room), item)
        steps = [(size - 1, stride, wanted) for size, stride, wanted in zip(shape, strides, dense, strict=True)]
        is_dense = all(not count or stride == wanted for count, stride, wanted in steps) and not interface.get("mask")
        if not is_dense or address % _ALIGNMENT:
            form = "contiguous" if growing_axis is None else f"the start of axis {growing_axis} of a contiguous array"
            raise InputError(f"{title} must be {form}, and start on a multiple of {_ALIGNMENT} bytes")
        size = item + sum(count * stride for count, stride, _ in steps)
        return cls(title, address, size, shape, not is_read_only, interface.get("stream"), room)


def _dense_strides(shape: Shape, item: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * item for axis in range(len(shape))]


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _is_type(typestr: str, dtype: np.dtype[Any]) -> bool:
    """As text, because NumPy cannot read back that of a type from ml_dtypes, such as bfloat16's `<V2`."""
    return typestr[1:] == dtype.str[1:] and (typestr[0] != ">" or dtype.itemsize == 1)


def _name_of(typestr: str) -> str:
    try:
        return "bfloat16" if typestr == "<V2" else str(np.dtype(typestr))
    except TypeError:
        return typestr


def _interface(value: object) -> _Interface | None:
    try:
        return getattr(value, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError) as error:  # PyTorch's, for a tensor that needs a gradient
        raise InputError(f"cannot use a {type(value).__name__} on the GPU: {error}") from error


class Call(NamedTuple):
    """The arguments of a run. PyTorch builds an interface anew each time that it is asked, so each is read once."""

    inputs: Sequence[object]
    out: Mapping[str, Array]
    interfaces: list[_Interface | None]
    """Those of the inputs, and then those of `out` in its own order."""


def as_call(inputs: Sequence[object], out: object) -> Call | None:
    """None if no array is on the GPU."""
    outputs = out if type(out) is dict or isinstance(out, Mapping) else {}
    interfaces = [*map(_interface, inputs), *map(_interface, outputs.values())]
    return Call(inputs, outputs, interfaces) if any(interfaces) else None


class _Checked(NamedTuple):
    """A call that was found right, and its arguments for C."""

    names: list[str]
    interfaces: list[_Interface]
    prepared: list[Shape] | None
    """The context's own list of shapes, which any later prepare or failure replaces."""
    inputs: list[int]
    outputs: list[int]
    stream: int

    def holds_for(self, context: NativeContext, call: Call) -> bool:
        is_same = self.interfaces == call.interfaces and self.names == [*call.out]
        return is_same and self.prepared is context.input_shapes


class DeviceRunner:
    """Checking a call takes as long as several kernels do, so one that repeats the last is not checked again."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._last: _Checked | None = None

    def run(self, context: NativeContext, call: Call) -> list[Array]:
        last = self._last
        if not (last and last.holds_for(context, call)):
            last = self._last = _prepare(context, self._manifest, call)
        context.run_on_device(last.inputs, last.outputs, last.stream)
        return [call.out[tensor.name] for tensor in self._manifest.outputs]


def _prepare(context: NativeContext, manifest: Manifest, call: Call) -> _Checked:
    if manifest.measures_sizes:
        raise InputError("this model has sizes that depend on its data, so it takes NumPy arrays and not CUDA arrays")
    if call.out.keys() != {tensor.name for tensor in manifest.outputs}:
        raise InputError(f"with CUDA arrays, out must give one for each of {arguments.list_tensors(manifest.outputs)}")
    inputs_axes = {cache.input: cache.axis for cache in manifest.caches}
    outputs_axes = {cache.output: cache.axis for cache in manifest.caches}
    out_interfaces = dict(zip(call.out, call.interfaces[len(call.inputs) :], strict=True))
    inputs = [
        _View.of(f"input {t.name!r}", t, call.inputs[n], call.interfaces[n], inputs_axes.get(n))
        for n, t in enumerate(manifest.inputs)
    ]
    outputs = [
        _View.of(f"out[{t.name!r}]", t, call.out[t.name], out_interfaces[t.name], outputs_axes.get(n))
        for n, t in enumerate(manifest.outputs)
    ]
    shapes, rooms = [view.shape for view in inputs], _rooms(manifest, inputs, outputs)
    if shapes != context.input_shapes or not rooms.items() <= context.dimensions.items():
        context.prepare(shapes, arguments.bind_dimensions(manifest.dimensions, manifest.inputs, shapes) | rooms)

    filled = list(context.output_shapes)
    for cache in manifest.caches:
        filled[cache.output] = _with_size(filled[cache.output], cache.axis, context.state_length(cache.number))
    for tensor, view, shape in zip(manifest.outputs, outputs, filled, strict=True):
        if view.shape != shape:
            wanted, got = describe(tensor.dtype, shape), describe(tensor.dtype, view.shape)
            raise InputError(f"{view.title} must be {wanted}, got {got}")
        if not view.is_writable:
            raise InputError(f"{view.title} must be writable")
    _refuse_overlaps([view for n, view in enumerate(inputs) if n not in inputs_axes], outputs)
    streams = {view.stream for view in (*inputs, *outputs) if view.stream is not None}
    if len(streams) > 1:
        raise InputError("the CUDA arrays must all be of one stream")
    addresses = [view.address for view in inputs]
    for cache in manifest.caches:
        addresses[cache.input] = outputs[cache.output].address  # An empty tensor of PyTorch's has none.
    copies: list[_Interface] = [dict(each) for each in call.interfaces if each]  # A producer may change its own.
    destinations, stream = [view.address for view in outputs], min(streams, default=0)
    return _Checked([*call.out], copies, context.input_shapes, addresses, destinations, stream)


def _rooms(manifest: Manifest, inputs: Sequence[_View], outputs: Sequence[_View]) -> dict[str, int]:
    """A cache is appended to in place. So its input and its output are views of one array, which has room to spare."""
    rooms: dict[str, int] = {}
    for cache in manifest.caches:
        past, present = inputs[cache.input], outputs[cache.output]
        if past.bytes and (past.address, past.room) != (present.address, present.room):
            raise InputError(f"{past.title} grows in place, so {present.title} must be a longer view of its memory")
        if present.room is not None and rooms.setdefault(cache.room, present.room) != present.room:
            raise InputError(f"{present.title} must have room for {rooms[cache.room]} positions, as the others have")
    longest: dict[str, int] = {}
    for cache in manifest.caches:
        longest[cache.room] = max(longest.get(cache.room, 0), outputs[cache.output].shape[cache.axis])
    return longest | rooms


def _refuse_overlaps(inputs: Sequence[_View], outputs: Sequence[_View]) -> None:
    """Inputs may overlap each other. Sorting keeps this quick for a decoder, which has many outputs."""
    written = sorted((view for view in outputs if view.bytes), key=lambda view: view.address)
    for first, second in (*pairwise(written), *product(inputs, written)):
        if max(first.address, second.address) < min(first.address + first.bytes, second.address + second.bytes):
            raise InputError(f"{first.title} and {second.title} overlap")
