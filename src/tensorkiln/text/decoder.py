"""A compiled decoder, and the key-value caches that it appends to.

Its first input is `input_ids[1, tokens]`, and its first output the logits after the last of those. Its caches are
state pairs that are filled to the length `past`. Any further inputs are an encoder's outputs of the same names.
"""

from collections.abc import Mapping, Sequence
from ctypes import c_void_p

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import RunError
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.model import JustCompiled
from tensorkiln.runtime.native import NativeContext

TOKENS, PAST, SOURCE = "tokens", "past", "source"
"""The names of the dimensions."""
CHUNK = 256
"""The most tokens in one run. That bounds the workspace and the wait for Ctrl-C, and still amortises the weights."""
_LEAST_ROOM = 256
_ROUNDING_SHARE = 0.05


class Decoder(JustCompiled):
    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        super().__init__(bundle, threads)
        self.manifest = bundle.manifest
        self.vocabulary = int(self.outputs[0].shape[-1])
        self._idle: list[NativeContext] = []

    def step(self, cache: "KeyValueCache", past: int, tokens: Sequence[int]) -> Array:
        """Writes the cache after its first `past` positions. It must have the room.

        `run` would examine each of the cache's dozens of arrays again, for every token.
        """
        ids, logits = np.array(tokens, np.int64), np.empty(self.vocabulary, np.float32)
        cache.inputs[0], cache.outputs[0] = ids.ctypes.data, logits.ctypes.data
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._resources().new_context()
        try:
            context.prepare_sizes(cache.dimensions | {TOKENS: len(ids), PAST: past})
            # A mixture of experts has sizes that depend on the data. Running again writes the same positions.
            while not context.run_at(cache.inputs, cache.outputs):
                cache.dimensions = context.needed_dimensions()
                context.prepare_sizes(cache.dimensions)
        finally:
            self._idle.append(context)
        return logits

    def looks_ahead(self) -> bool:
        """Whether what the first token leaves in the caches depends on the second, by more than rounding could."""

        def first_entries(second: int) -> Array:
            cache = KeyValueCache(self, {})
            cache.reserve(0, 2, 2)
            self.step(cache, 0, [self.vocabulary // 4, second])
            return cache.entries(0)

        one, other = first_entries(self.vocabulary // 3), first_entries(self.vocabulary // 2)
        return bool(np.linalg.norm(one - other) > _ROUNDING_SHARE * np.linalg.norm(one))


class KeyValueCache:
    """One sequence's buffers, with their addresses and sizes as the C API takes them."""

    def __init__(self, decoder: Decoder, encoded: Mapping[str, Array]) -> None:
        manifest = self._manifest = decoder.manifest
        self.inputs, self.outputs = (c_void_p * len(manifest.inputs))(), (c_void_p * len(manifest.outputs))()
        self.dimensions = {dimension.name: dimension.typical or 0 for dimension in manifest.dimensions}
        self._encoded = encoded
        self._buffers: dict[int, Array] = {}
        for number, tensor in enumerate(manifest.inputs):
            if (array := encoded.get(tensor.name)) is not None:
                self.inputs[number] = array.ctypes.data
                if SOURCE in tensor.shape:
                    self.dimensions[SOURCE] = array.shape[tensor.shape.index(SOURCE)]
        self._room = 0

    def entries(self, position: int) -> Array:
        """The keys and values of all layers at one position, as one vector."""
        layers = [self._buffers[cache.number].take(position, cache.axis) for cache in self._manifest.caches]
        return np.concatenate(layers, axis=None, dtype=np.float32)

    def reserve(self, filled: int, needed: int, most: int) -> None:
        """If the room is short, moves the `filled` positions to buffers of twice what is `needed`."""
        if needed <= self._room:
            return
        room = min(max(2 * needed, _LEAST_ROOM), most)
        self._room = 0  # If Ctrl-C stops this halfway, the next call starts it again.
        for cache in self._manifest.caches:
            tensor, kept = self._manifest.inputs[cache.input], (slice(None),) * cache.axis + (slice(filled),)
            try:
                buffer = np.empty([room if size == PAST else int(size) for size in tensor.shape], tensor.dtype)
            except MemoryError as error:
                raise RunError(f"not enough memory for a cache of {room} tokens") from error
            if filled:
                buffer[kept] = self._buffers[cache.number][kept]
            self._buffers[cache.number], self.dimensions[cache.room] = buffer, room
            self.inputs[cache.input] = self.outputs[cache.output] = buffer.ctypes.data
        self._room = room
