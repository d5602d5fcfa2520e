"""Values and I/O binding, on the CPU. A value is an array, or the list that `run` gives for a sequence."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorkiln.core.dtypes import Array, DType
from tensorkiln.ort import errors
from tensorkiln.ort.interface import tensor_type
from tensorkiln.runtime.description import DTYPE_NAMES

if TYPE_CHECKING:
    from tensorkiln.ort.session import InferenceSession

_TYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()} | {"object": 8}


class OrtValue:
    def __init__(self, content: Array | list[Any] | None) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """It shares the array's memory, if that is dense."""
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        _require_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """From a tensor, or from the capsule that its `__dlpack__` gave."""
        tensor = data if hasattr(data, "__dlpack__") else SimpleNamespace(__dlpack__=lambda **_: data)
        return cls.ortvalue_from_numpy(np.from_dlpack(tensor))

    def numpy(self) -> Array:
        if self._content is None:
            raise errors.InvalidArgument("the output has no value until the binding has been run")
        if isinstance(self._content, list):
            raise errors.InvalidArgument("the value is a sequence, and no tensor; `run` gives it as a list")
        return self._content

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return tensor_type(self.numpy().dtype.name)

    def element_type(self) -> int:
        return _TYPE_CODES[self.numpy().dtype.name]

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and not any(isinstance(item, dict) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: ArrayLike) -> None:
        np.copyto(self.numpy(), np.asarray(data).reshape(self.shape()), casting="no")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


class IOBinding:
    """Inputs are read in place at each run, and outputs are written in place.

    An output that was given no memory keeps that of its first result, until it is bound again.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, ArrayLike] = {}
        self._outputs: dict[str, Array | list[Any] | None] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        if name not in self._session._inputs:
            raise errors.FailedRun(f"unknown input {name!r}; the model takes {list(self._session._inputs)}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f"the memory for output {name!r} needs an element_type and a shape")
        else:
            self._outputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [*map(OrtValue, self._outputs.values())]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [*map(copy.deepcopy, self._outputs.values())]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """On the CPU nothing is pending."""

    def synchronize_outputs(self) -> None:
        """On the CPU nothing is pending."""


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented(f"tensorkiln.ort has only the device 'cpu', and not {device_type!r}")


def _dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    """From NumPy's type, or ONNX's code."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if element_type not in DTYPE_NAMES:
        raise errors.NotImplemented(f"ONNX's element type {element_type} is not implemented")
    return DType(DTYPE_NAMES[element_type]).numpy


def _array_at(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> Array:
    dtype = _dtype(element_type)
    if not (size := math.prod(shape) * dtype.itemsize):  # PyTorch gives an empty tensor the address 0.
        return np.empty(shape, dtype)
    if not address:
        raise errors.InvalidArgument("buffer_ptr is null")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)
