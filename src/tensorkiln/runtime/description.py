"""What a library says of itself through `NAME_describe`, and the check that a manifest says the same.

Arrays are allocated as the manifest says and filled as the library does, so a difference would corrupt memory.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import BundleError
from tensorkiln.runtime.manifest import DEVICES, FILE, Cache, Manifest, Tensor

DTYPE_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
"""By `tensorkiln_dtype`."""

# The structs of c/api.h, in the codes of the `struct` module. A size_t is as wide as a pointer.
_DESCRIPTION, _DIMENSION, _TENSOR, _STATE = "iiiiPPPPPiP", "Pqqqi", "PiiiPP", "iiiii"

_MEASURED_SIZE = re.compile(r"\w+\.\d+")
"""How a formula names a size that depends on the data, as in `nonzero.0`."""


class LibraryMemory(ABC):
    """That of a loaded library, in this process or on a remote machine."""

    pointer: np.dtype[Any]

    @abstractmethod
    def read(self, address: int, dtype: np.dtype[Any], count: int) -> Array: ...

    @abstractmethod
    def read_text(self, address: int) -> str: ...


class _Dimension(NamedTuple):
    name: str
    min: int
    max: int | None
    typical: int | None

    def __str__(self) -> str:
        return f"{self.name!r} (min={self.min}, max={self.max}, typical={self.typical})"


class _Port(NamedTuple):
    name: str
    dtype: str
    shape: list[int | str]

    def __str__(self) -> str:
        return f"{self.name!r}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Description:
    """A `tensorkiln_description`, in the manifest's terms."""

    def __init__(self, memory: LibraryMemory, address: int) -> None:
        self._memory = memory
        _, dimension_count, input_count, output_count, *pointers = self._struct(address, _DESCRIPTION)
        dimensions, inputs, outputs, _, instruction_set, state_count, states = pointers

        self._instruction_set = memory.read_text(instruction_set)
        self._inputs = [self._port(*fields) for fields in self._table(inputs, input_count, _TENSOR)]
        self._outputs = [self._port(*fields) for fields in self._table(outputs, output_count, _TENSOR)]
        self._dimensions: list[_Dimension] = []
        self._has_capacities = False
        for name, low, high, typical, is_capacity in self._table(dimensions, dimension_count, _DIMENSION):
            self._dimensions.append(_Dimension(memory.read_text(name), low, high, typical))
            self._has_capacities |= bool(is_capacity)
        self._caches: list[Cache] = []
        for number, (input, output, axis, length, room) in enumerate(self._table(states, state_count, _STATE)):
            if axis >= 0:
                self._caches.append(Cache(number, input, output, axis, self._dimensions[room].name))
                self._inputs[input].shape[axis] = self._dimensions[length].name

    def check(self, manifest: Manifest) -> None:
        if difference := next(self._differences(manifest), None):
            raise mismatch(manifest, difference)

    def _differences(self, manifest: Manifest) -> Iterator[str]:
        device = self._instruction_set if self._instruction_set in DEVICES else ""
        if manifest.device != device:
            yield f"it says {manifest.instruction_set}, and the library is for {self._instruction_set}"
        dimensions = [_Dimension(_as_in_c(d.name), d.min, d.max, d.typical) for d in manifest.dimensions]
        yield from _compare("dimension", dimensions, self._dimensions)
        caches = [replace(cache, room=_as_in_c(cache.room)) for cache in manifest.caches]
        yield from _compare("cache", caches, self._caches)
        yield from _compare("input", [*map(_port_of, manifest.inputs)], self._inputs)
        outputs = [*map(_port_of, manifest.outputs)]
        for cache in self._caches:
            # Where C has the room, the manifest has a formula for the filled part, which is only there to be read.
            with suppress(IndexError):  # The comparison reports that.
                outputs[cache.output].shape[cache.axis] = self._outputs[cache.output].shape[cache.axis]
        yield from _compare("output", outputs, self._outputs)
        if not manifest.measures_sizes and self._measures_sizes():
            yield "it says that no size depends on the data, and in the library one does"

    def _measures_sizes(self) -> bool:
        """A measured size that has no capacity, and is in no output's shape, does not concern the caller."""
        formulas = (size for port in self._outputs for size in port.shape if isinstance(size, str))
        names = (name for formula in formulas for name in _MEASURED_SIZE.findall(formula))
        return self._has_capacities or any(all(name not in d.name for d in self._dimensions) for name in names)

    def _port(self, name: int, dtype: int, _: int, rank: int, shape: int, symbols: int) -> _Port:
        read_text = self._memory.read_text
        axes = zip(self._array(shape, rank, "q"), self._array(symbols, rank, "P"), strict=True)
        sizes = [read_text(symbol) if symbol else size for size, symbol in axes]
        return _Port(read_text(name), DTYPE_NAMES.get(dtype, f"type {dtype}"), sizes)

    def _table(self, address: int, count: int, codes: str) -> Iterable[tuple[int, ...]]:
        return (self._struct(pointer, codes) for pointer in self._array(address, count, "P"))

    def _array(self, address: int, count: int, code: str) -> list[int]:
        return self._memory.read(address, self._dtype(code), count).tolist() if count else []

    def _struct(self, address: int, codes: str) -> tuple[int, ...]:
        layout = np.dtype([("", self._dtype(code)) for code in codes], align=True)
        return tuple(self._memory.read(address, layout, 1).item())

    def _dtype(self, code: str) -> np.dtype[Any]:
        return self._memory.pointer if code == "P" else np.dtype(code)


def mismatch(manifest: Manifest, difference: str) -> BundleError:
    return BundleError(f"{FILE} does not describe {manifest.files['library']}: {difference}")


def _compare(kind: str, claimed: Sequence[object], actual: Sequence[object]) -> Iterator[str]:
    if len(claimed) != len(actual):
        yield f"its number of {kind}s is {len(claimed)}, and the library's is {len(actual)}"
    for ours, theirs in zip(claimed, actual, strict=False):
        if ours != theirs:
            yield f"it has the {kind} {ours} where the library has {theirs}"


def _port_of(tensor: Tensor) -> _Port:
    shape = [_as_in_c(size) if isinstance(size, str) else size for size in tensor.shape]
    return _Port(_as_in_c(tensor.name), tensor.dtype.name, shape)


def _as_in_c(text: str) -> str:
    """A C string ends at its first zero, and has escapes for what UTF-8 cannot hold."""
    return str(text).partition("\0")[0].encode(errors="backslashreplace").decode()
