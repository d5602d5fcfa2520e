"""Element types. Each is named as in NumPy, or in `ml_dtypes` where NumPy has no such type.

Kernels compute with the native types. A narrow type is only stored, moved and converted: arithmetic on it happens
in its `wide` type.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Specials(Enum):
    """Which codes of a float format are not numbers."""

    IEEE = "ieee"
    """The highest exponent holds the infinities and NaN."""
    ALL_ONES = "all ones"
    """The highest magnitude is NaN, and nothing is infinite."""
    NEGATIVE_ZERO = "negative zero"
    """The sign bit alone is NaN, and nothing is infinite."""
    NONE = "none"


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    fraction_bits: int
    bias: int
    specials: Specials
    has_sign: bool = True

    @property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.fraction_bits

    @property
    def largest_code(self) -> int:
        """That of the largest finite number."""
        reserved = {Specials.IEEE: 1 << self.fraction_bits, Specials.ALL_ONES: 1}.get(self.specials, 0)
        return (1 << self.magnitude_bits) - 1 - reserved

    @property
    def largest(self) -> float:
        exponent, fraction = divmod(self.largest_code, 1 << self.fraction_bits)
        return (1 + fraction / (1 << self.fraction_bits)) * 2.0 ** (exponent - self.bias)


class DType(Enum):
    """An element type. Booleans are stored as bytes that hold 0 or 1, and smaller types in the low bits of a byte."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F32 = "float32"
    F64 = "float64"

    F16 = "float16"
    BF16 = "bfloat16"
    F8E4M3FN = "float8_e4m3fn"
    F8E4M3FNUZ = "float8_e4m3fnuz"
    F8E5M2 = "float8_e5m2"
    F8E5M2FNUZ = "float8_e5m2fnuz"
    F8E8M0 = "float8_e8m0fnu"
    F6E2M3 = "float6_e2m3fn"
    F6E3M2 = "float6_e3m2fn"
    F4E2M1 = "float4_e2m1fn"
    I4 = "int4"
    U4 = "uint4"
    I2 = "int2"
    U2 = "uint2"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.is_narrow and self != F16:
            # It can take a second to load, so only a model that has one of its types pays for it.
            scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), self.value)
            return np.dtype(scalar)
        return np.dtype(self.value)

    @cached_property
    def is_narrow(self) -> bool:
        return self in FLOAT_FORMATS or self in _NARROW_INTEGER_BITS

    @cached_property
    def wide(self) -> DType:
        """The native type that holds all of its values."""
        if self in _NARROW_INTEGER_BITS:
            return I8 if self in (DType.I4, DType.I2) else U8
        return F32 if self.is_narrow else self

    @cached_property
    def storage(self) -> DType:
        """The native type that holds its bits."""
        return self if not self.is_narrow else U16 if self.bits > 8 else U8

    @cached_property
    def bits(self) -> int:
        if layout := FLOAT_FORMATS.get(self):
            return layout.has_sign + layout.magnitude_bits
        return _NARROW_INTEGER_BITS.get(self) or 8 * self.numpy.itemsize

    @cached_property
    def bytes(self) -> int:
        return self.storage.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.wide.numpy.kind == "f"

    @cached_property
    def is_integer(self) -> bool:
        return self.wide.numpy.kind in "iu"

    @cached_property
    def is_signed(self) -> bool:
        return self.wide.numpy.kind in "if"

    @cached_property
    def c_name(self) -> str:
        return {BOOL: "uint8_t", F32: "float", F64: "double"}.get(self, f"{self.storage.value}_t")

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        if self.is_integer:
            lowest = -(1 << self.bits - 1) if self.is_signed else 0
            return lowest, lowest + (1 << self.bits) - 1
        return (-np.inf, np.inf) if self.is_float else (False, True)

    def __str__(self) -> str:
        return self.name.lower()


BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64, F16, BF16, *_ = DType

FLOAT_FORMATS = {
    F16: FloatFormat(5, 10, 15, Specials.IEEE),
    BF16: FloatFormat(8, 7, 127, Specials.IEEE),
    DType.F8E4M3FN: FloatFormat(4, 3, 7, Specials.ALL_ONES),
    DType.F8E4M3FNUZ: FloatFormat(4, 3, 8, Specials.NEGATIVE_ZERO),
    DType.F8E5M2: FloatFormat(5, 2, 15, Specials.IEEE),
    DType.F8E5M2FNUZ: FloatFormat(5, 2, 16, Specials.NEGATIVE_ZERO),
    DType.F8E8M0: FloatFormat(8, 0, 127, Specials.ALL_ONES, has_sign=False),
    DType.F6E2M3: FloatFormat(2, 3, 1, Specials.NONE),
    DType.F6E3M2: FloatFormat(3, 2, 3, Specials.NONE),
    DType.F4E2M1: FloatFormat(2, 1, 1, Specials.NONE),
}
"""Of the narrow float types. F8E8M0 holds only powers of two: it has no zero and no subnormal numbers."""
_NARROW_INTEGER_BITS = {DType.I4: 4, DType.U4: 4, DType.I2: 2, DType.U2: 2}

NATIVE_TYPES = tuple(dtype for dtype in DType if not dtype.is_narrow)


def dtype_of(array: Array) -> DType:
    return DType(array.dtype.name)
