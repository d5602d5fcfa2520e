"""Caches that grow in place, behind arrays that behave like any others.

A run returns each cache as a view of a buffer with room to spare. Given that view back, the next
run appends to the same buffer, which leaves every earlier view as it was. Any other array, such as
an older view or a reordered beam, is first copied into a new buffer.
"""

import math
import weakref
from collections.abc import Callable

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import Array
from tensorkiln.runtime.capacity import AnyContext, remembered_dimensions, run_prepared
from tensorkiln.runtime.manifest import Manifest, Tensor
from tensorkiln.runtime.native import Shape

_LEAST_ROOM = 64


class GrowingCaches:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._filled: dict[int, int] = {}
        """The length that each of our buffers has reached, by its id. A run that uses one takes its entry out."""

    def run(
        self, context: AnyContext, inputs: list[Array], new_output: Callable[[Tensor, Shape], Array]
    ) -> list[Array]:
        manifest, shapes = self._manifest, [array.shape for array in inputs]
        dimensions = remembered_dimensions(context, manifest, shapes)
        most = self._most_room(inputs)
        context.prepare(shapes, dimensions | {cache.room: most for cache in manifest.caches})
        lengths = [context.state_length(cache.number) for cache in manifest.caches]
        claimed = [self._claim(inputs[cache.input], cache.axis) for cache in manifest.caches]
        for room in {cache.room for cache in manifest.caches}:
            sharing = [n for n, cache in enumerate(manifest.caches) if cache.room == room]
            needed = max(lengths[n] for n in sharing)
            offered = (buffer.shape[manifest.caches[n].axis] for n in sharing if (buffer := claimed[n]) is not None)
            doubled = min(max(2 * needed, _LEAST_ROOM), most)
            dimensions[room] = next((size for size in offered if size >= needed), doubled)

        buffers = {}
        for cache, buffer in zip(manifest.caches, claimed, strict=True):
            if buffer is None or buffer.shape[cache.axis] != dimensions[cache.room]:
                buffer = self._copy(
                    inputs[cache.input], manifest.inputs[cache.input], cache.axis, dimensions[cache.room]
                )
            inputs[cache.input] = buffers[manifest.outputs[cache.output].name] = buffer

        def output(tensor: Tensor, shape: Shape) -> Array:
            return buffers[tensor.name] if tensor.name in buffers else new_output(tensor, shape)

        context.prepare(shapes, dimensions)
        outputs = run_prepared(context, manifest, inputs, output)
        for cache, length in zip(manifest.caches, lengths, strict=True):
            self._filled[id(inputs[cache.input])] = length
            outputs[cache.output] = _first(inputs[cache.input], cache.axis, length)
        return outputs

    def _most_room(self, inputs: list[Array]) -> int:
        """Prepare refuses a buffer that the target could not address."""
        if self._manifest.platform != "wasm32":
            return LARGEST_DIMENSION
        caches = ((inputs[cache.input], cache.axis) for cache in self._manifest.caches)
        position_bytes = max(a.itemsize * math.prod(a.shape[:axis] + a.shape[axis + 1 :]) for a, axis in caches)
        return LARGEST_DIMENSION // max(position_bytes, 1)

    def _claim(self, view: Array, axis: int) -> Array | None:
        """The buffer, if the view is all that it holds."""
        buffer = view.base
        if not isinstance(buffer, np.ndarray) or (length := self._filled.get(id(buffer))) is None:
            return None
        is_whole = buffer.ndim == view.ndim and _place(view) == _place(_first(buffer, axis, length))
        return buffer if is_whole and self._filled.pop(id(buffer), None) == length else None

    def _copy(self, array: Array, tensor: Tensor, axis: int, room: int) -> Array:
        buffer = np.empty((*array.shape[:axis], room, *array.shape[axis + 1 :]), tensor.dtype)
        _first(buffer, axis, array.shape[axis])[...] = array
        weakref.finalize(buffer, self._filled.pop, id(buffer), None).atexit = False
        return buffer


def _first(buffer: Array, axis: int, length: int) -> Array:
    return buffer[(slice(None),) * axis + (slice(length),)]


def _place(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype
