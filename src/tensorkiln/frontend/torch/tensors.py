"""PyTorch's tensors as NumPy arrays and back, without a copy."""

import torch

from tensorkiln.core.dtypes import Array, DType, dtype_of
from tensorkiln.core.errors import UnsupportedError

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType if dtype.bits >= 8 and hasattr(torch, dtype.value)}
_TORCH_DTYPES = {dtype: theirs for theirs, dtype in _DTYPES.items()}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype} is not implemented")
    return _DTYPES[dtype]


def as_array(tensor: torch.Tensor) -> Array:
    """A view of its memory, or of a copy if it is on another device."""
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor.detach()) is not torch.Tensor:
        raise UnsupportedError("only dense tensors that hold their data are implemented")
    dtype = element_type(tensor.dtype)
    if not dtype.is_narrow:
        return tensor.numpy(force=True)
    return tensor.detach().view(_TORCH_DTYPES[dtype.storage]).numpy(force=True).view(dtype.numpy)


def as_tensor(array: Array) -> torch.Tensor:
    if not array.size:
        # NumPy gives an empty array strides of zero, with which PyTorch refuses some views.
        return torch.empty(array.shape, dtype=_TORCH_DTYPES[dtype_of(array)])
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    dtype = dtype_of(array)
    return torch.from_numpy(array.view(dtype.storage.numpy)).view(_TORCH_DTYPES[dtype])
