"""Element types. Each is named as in NumPy."""

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(Enum):
    """An element type. Booleans are stored as bytes that hold 0 or 1."""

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

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.value)

    @cached_property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.numpy.kind == "f"

    @cached_property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"

    @cached_property
    def is_signed(self) -> bool:
        return self.numpy.kind in "if"

    @cached_property
    def c_name(self) -> str:
        return {"bool": "uint8_t", "float32": "float", "float64": "double"}.get(self.value, f"{self.value}_t")

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        if self.is_integer:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return (-np.inf, np.inf) if self.is_float else (False, True)

    def __str__(self) -> str:
        return self.name.lower()


BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64 = DType


def dtype_of(array: Array) -> DType:
    return DType(array.dtype.name)
