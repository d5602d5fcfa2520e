"""Caches that grow in place, behind arrays that behave like any others.

A run returns each cache as a view of a buffer with room to spare. Given that view back, the next
run appends to the same buffer, which leaves every earlier view as it was. Any other array, such as
an older view or a reordered beam, is first copied into a new buffer.

A GPU keeps a copy of each buffer, and is not sent it again. Its views are read-only, so that the two stay equal.
"""

import math
import weakref
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.runtime.context import Context, NewOutput
from tensorkiln.runtime.manifest import Manifest, Shape, Tensor

_LEAST_ROOM = 64


class _Filled(NamedTuple):
    length: int
    writer: Context
    view: weakref.ref[Array]
    """The one that the run returned."""


class _Claim(NamedTuple):
    buffer: Array
    room: int
    writer: Context


class GrowingCaches:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._filled: dict[int, _Filled] = {}
        """How far each of our buffers has got, by its id. A run that uses one takes its entry out."""

    def run(self, context: Context, inputs: list[Array], new_output: NewOutput) -> list[Array]:
        manifest = self._manifest
        dimensions = context.remembered_dimensions([array.shape for array in inputs])
        claims = [self._claim(inputs[cache.input], cache.axis) for cache in manifest.caches]
        lengths = self._prepare(context, inputs, dimensions, claims)

        buffers, is_unchanged = {}, True
        for cache, claim in zip(manifest.caches, claims, strict=True):
            if claim and claim.room == context.dimensions[cache.room]:
                buffer = claim.buffer
                is_unchanged &= claim.writer is context
            else:
                tensor, is_unchanged = manifest.inputs[cache.input], False
                buffer = self._copy(inputs[cache.input], tensor, cache.axis, context.dimensions[cache.room])
            inputs[cache.input] = buffers[manifest.outputs[cache.output].name] = buffer
        if manifest.device:
            context.trust_states(is_unchanged)

        def output(tensor: Tensor, shape: Shape) -> Array:
            return buffers[tensor.name] if tensor.name in buffers else new_output(tensor, shape)

        outputs = context.run_prepared(inputs, output)
        for cache, length in zip(manifest.caches, lengths, strict=True):
            outputs[cache.output] = view = _first(inputs[cache.input], cache.axis, length)
            self._filled[id(inputs[cache.input])] = _Filled(length, context, weakref.ref(view))
            if manifest.device:
                view.flags.writeable = False
        return outputs

    def _prepare(
        self, context: Context, inputs: list[Array], dimensions: dict[str, int], claims: list[_Claim | None]
    ) -> list[int]:
        """With a claimed buffer's room if that is enough, and else twice what is needed. Gives the new lengths."""
        caches, shapes, most = self._manifest.caches, [array.shape for array in inputs], self._most_room(inputs)
        offered = {cache.room: claim.room for cache, claim in zip(caches, claims, strict=True) if claim}

        def doubled(length: int) -> int:
            return min(max(2 * length, _LEAST_ROOM), most)

        # Only a prepare that succeeds says what is needed. A GPU allocates the room then, so the guesses start low.
        rooms = {cache.room: doubled(shapes[cache.input][cache.axis]) for cache in caches} | offered
        while True:
            try:
                context.prepare(shapes, dimensions | rooms)
                break
            except InputError as error:
                short = next((room for room in rooms if str(error).startswith(f"{room} must be at least")), None)
                if short is None or rooms[short] >= most:
                    raise
                rooms[short] = doubled(rooms[short])
        lengths = [context.state_length(cache.number) for cache in caches]
        wanted = {
            room: doubled(max(length for cache, length in zip(caches, lengths, strict=True) if cache.room == room))
            for room in rooms
            if rooms[room] != offered.get(room)
        }
        if rooms | wanted != rooms:
            context.prepare(shapes, dimensions | rooms | wanted)
        return lengths

    def _most_room(self, inputs: list[Array]) -> int:
        """Prepare refuses a buffer that the target could not address."""
        if self._manifest.platform != "wasm32":
            return LARGEST_DIMENSION
        caches = ((inputs[cache.input], cache.axis) for cache in self._manifest.caches)
        position_bytes = max(a.itemsize * math.prod(a.shape[:axis] + a.shape[axis + 1 :]) for a, axis in caches)
        return LARGEST_DIMENSION // max(position_bytes, 1)

    def _claim(self, view: Array, axis: int) -> _Claim | None:
        """The buffer, if the view is all that it holds."""
        buffer = view.base
        if not isinstance(buffer, np.ndarray) or (filled := self._filled.get(id(buffer))) is None:
            return None
        whole = _first(buffer, axis, filled.length)
        # Reading an address is slow, and the view that was handed out cannot have moved.
        is_whole = _layout(view) == _layout(whole) and (view is filled.view() or view.ctypes.data == whole.ctypes.data)
        is_ours = is_whole and self._filled.pop(id(buffer), None) is filled
        return _Claim(buffer, buffer.shape[axis], filled.writer) if is_ours else None

    def _copy(self, array: Array, tensor: Tensor, axis: int, room: int) -> Array:
        buffer = np.empty((*array.shape[:axis], room, *array.shape[axis + 1 :]), tensor.dtype)
        _first(buffer, axis, array.shape[axis])[...] = array
        weakref.finalize(buffer, self._filled.pop, id(buffer), None).atexit = False
        return buffer


def _first(buffer: Array, axis: int, length: int) -> Array:
    return buffer[(slice(None),) * axis + (slice(length),)]


def _layout(array: Array) -> tuple[object, ...]:
    return array.shape, array.strides, array.dtype
