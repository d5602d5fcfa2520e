"""The compiled models behind one session.

Most sessions have one, with the declared shapes. But ONNX Runtime takes feeds that differ from the declarations, and a
compiled model relies on them. For each kind of such a feed the session compiles another *variant*.
"""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from tensorkiln.compiler.identity import compiler_identity, host_identity
from tensorkiln.compiler.records import default_file
from tensorkiln.core.dtypes import Array
from tensorkiln.ort import errors, store
from tensorkiln.ort.interface import Axes, Interface
from tensorkiln.ort.options import Settings
from tensorkiln.ort.pieces import digest_of
from tensorkiln.ort.source import Source
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.model import Model
from tensorkiln.support.machine import this_cpu
from tensorkiln.toolchain.cache import Cache, key_of

Variant: TypeAlias = tuple[tuple[str, Axes], ...]
"""The inputs that are fed, each with its axes."""

_MOST_OPEN = 8
"""Each has its own copy of the weights. One that was dropped comes back from the cache."""


class Variants:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._models: dict[Variant, Model] = {}
        self._refusals: dict[Variant, errors.InvalidGraph] = {}
        self._compiling = threading.Lock()
        weights = [(name, x.dtype, x.shape, digest_of(_bytes_of(x))) for name, x in settings.initializers.items()]
        edits = repr((settings.sizes_by_name, settings.sizes_by_denotation, weights))
        model_key = key_of("session", compiler_identity(), source.digest, edits)
        self.interface = Interface.from_bytes(Cache.default().get_or_make(model_key, self._describe))
        self._data_digests = source.data_digests(self.interface.data_files)
        self._key = key_of(model_key, *self._data_digests, repr(settings.compile_options), _machine())

    def declared(self) -> Model | None:
        """None if it needs what only a feed can give: the rank of an input, or its sizes."""
        known = tuple((port.name, port.axes) for port in self.interface.inputs if port.axes is not None)
        return None if len(known) < len(self.interface.inputs) or self._needs_sizes(known) else self.model(known)

    def for_feed(self, feed: Mapping[str, Array]) -> Iterator[Variant]:
        """Those that may take it, the most general first. Its ranks and fixed sizes must have been checked."""
        ports = (port for port in (*self.interface.inputs, *self.interface.overridable) if port.name in feed)
        # ONNX Runtime checks no shape of what is declared a scalar.
        declared = {port.name: port.axes or (None,) * feed[port.name].ndim for port in ports}
        pairs = {pair for name, axes in declared.items() for pair in zip(axes, feed[name].shape, strict=True)}
        sizes_by_name = Counter(axis for axis, _ in pairs if isinstance(axis, str))
        unequal = {name for name, count in sizes_by_name.items() if count > 1}
        # Nor that axes of one name are equal.
        general = tuple(
            (name, tuple(None if axis in unequal else axis for axis in axes)) for name, axes in declared.items()
        )
        if self._needs_sizes(general):
            yield tuple((name, feed[name].shape) for name in declared)
            return
        yield general
        # A size that is known to be 1 can be broadcast, or squeezed, where a symbolic one cannot always.
        with_ones = tuple(
            (name, tuple(1 if size == 1 else axis for axis, size in zip(axes, feed[name].shape, strict=True)))
            for name, axes in general
        )
        if with_ones != general:
            yield with_ones

    def model(self, variant: Variant) -> Model:
        """Raises InvalidGraph if the model is not valid with these shapes, or is not supported."""
        if isinstance(found := self._find(variant), errors.InvalidGraph):
            raise _without_traceback(found)
        return found

    def _needs_sizes(self, variant: Variant) -> bool:
        """A size may also be symbolic because it depends on the data, and then no shapes help."""
        is_symbolic = any(not isinstance(axis, int) for _, axes in variant for axis in axes)
        if is_symbolic and isinstance(refusal := self._find(variant), errors.NeedsFixedSizes):
            warnings.warn(f"tensorkiln.ort compiles this model again for each new shape: {refusal}", stacklevel=1)
            return True
        return False

    def _find(self, variant: Variant) -> Model | errors.InvalidGraph:
        if found := self._models.get(variant) or self._refusals.get(variant):
            return found
        with self._compiling:
            return self._models.get(variant) or self._refusals.get(variant) or self._open(variant)

    def _open(self, variant: Variant) -> Model | errors.InvalidGraph:
        try:
            bundle = store.get_or_make(key_of(self._key, repr(variant)), lambda: self._compile(variant))
        except errors.InvalidGraph as refusal:
            return self._refusals.setdefault(variant, _without_traceback(refusal))
        if len(self._models) == _MOST_OPEN:
            del self._models[next(iter(self._models))]
        return self._models.setdefault(variant, Model(bundle, self._settings.threads))

    def _describe(self) -> bytes:
        from tensorkiln.ort.describing import describe  # With a warm cache, none of the compiler is imported.

        with errors.refusing_as_onnx_runtime():
            interface = describe(self._source, self._settings)
        self._require(self._source.is_unchanged())
        return interface.to_bytes()

    def _compile(self, variant: Variant) -> Bundle:
        from tensorkiln.ort.compiling import compile_variant

        try:
            with errors.refusing_as_onnx_runtime():
                return compile_variant(self._source, self._settings, dict(variant))
        finally:
            # What was compiled must be what the key stands for.
            data_digests = self._source.data_digests(self.interface.data_files)
            self._require(self._source.is_unchanged() and data_digests == self._data_digests)

    def _require(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            raise errors.Fail(
                f"{self._source.beside} or its data has changed since the session was made; make a new one"
            )


def _without_traceback(refusal: errors.InvalidGraph) -> errors.InvalidGraph:
    """Its frames hold the whole graph. `copy.copy` would keep them in a process that has imported Dask."""
    return type(refusal)(*refusal.args)


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _machine() -> str:
    """The CPU, and what has been tuned for it."""
    records = b""
    with suppress(OSError):
        records = default_file().read_bytes()
    return repr((host_identity(), this_cpu().name, digest_of(np.frombuffer(records, np.uint8))))
