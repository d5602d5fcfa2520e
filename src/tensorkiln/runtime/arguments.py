"""Checking a caller's arrays against a model's inputs and outputs."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tensorkiln.core.dim import Dim
from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.errors import InputError
from tensorkiln.runtime.manifest import Manifest, Shape, Tensor, describe


def list_tensors(tensors: Iterable[Tensor]) -> str:
    return ", ".join(f"{tensor.name!r}: {tensor}" for tensor in tensors) or "nothing"


def example_feed(names: Iterable[str]) -> str:
    return "{" + ", ".join(f"{name!r}: ..." for name in names) + "}"


def in_order(tensors: Mapping[str, Tensor], feed: Mapping[str, object]) -> list[object]:
    """The values of `feed`, which must have exactly the tensors' names."""
    if type(feed) is not dict and not isinstance(feed, Mapping):
        raise InputError(
            f"expected a dict of arrays by name, got {type(feed).__name__}; "
            f"call model.run({example_feed(tensors)}), or give arrays in order to model(...)"
        )
    if feed.keys() == tensors.keys():
        return [*map(feed.__getitem__, tensors)]
    problems = [f"unknown input {name!r}" for name in feed if name not in tensors]
    problems += [f"missing input {name!r}" for name in tensors if name not in feed]
    raise InputError(f"{', '.join(problems)}; the model takes {list_tensors(tensors.values())}")


def as_input(tensor: Tensor, value: object, as_it_is: bool = False) -> Array:
    """`value` as C can read it: dense, aligned and in native byte order. It is copied only if it is not."""
    array = value if type(value) is np.ndarray else as_array(tensor, value)
    if array.dtype == tensor.dtype:
        flags = array.flags
        if as_it_is or (flags.c_contiguous and flags.aligned):
            return array
    elif array.dtype.name != tensor.dtype.name:
        raise InputError(f"input {tensor.name!r} must be {tensor}, got {describe(array.dtype, array.shape)}")
    return np.array(array, tensor.dtype, order="C")


def as_array(tensor: Tensor, value: object) -> Array:
    """Python's own numbers have no element type, so they take the tensor's. Anything else keeps the one it has."""
    try:
        if type(value) in (list, tuple, range, bool, int, float):
            return _numbers_as(tensor.dtype, value)
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise InputError(f"input {tensor.name!r} must be {tensor}, got a {type(value).__name__}: {error}") from error


def _numbers_as(dtype: np.dtype[Any], given: object) -> Array:
    """Floats are rounded, and nothing else may change."""
    numbers = np.asarray(given)
    if numbers.dtype == dtype:
        return numbers
    if numbers.dtype.kind not in "biuf":
        raise ValueError("it holds something other than numbers of up to 64 bits")
    with np.errstate(all="ignore"):
        converted = numbers.astype(dtype)
    if DType(dtype.name).is_float:
        return converted
    if not np.array_equal(converted, numbers):
        raise ValueError(f"it holds numbers that do not fit {dtype.name}")
    # NumPy takes a list such as [2**63 + 1, 1] for floats, and so has rounded it.
    return np.array(given, dtype) if numbers.dtype.kind == "f" else converted


def as_inputs(tensors: Sequence[Tensor], feed: Mapping[str, object]) -> list[Array]:
    return [*map(as_input, tensors, in_order({tensor.name: tensor for tensor in tensors}, feed))]


def bind_dimensions(dimensions: Sequence[Dim], tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> dict[str, int]:
    """Each dimension's size, in order: what the tensors' shapes make it, or else its typical one."""
    bound: dict[str, tuple[int, str]] = {}
    for tensor, shape in zip(tensors, shapes, strict=True):
        fits = len(shape) == len(tensor.shape) and all(
            isinstance(wanted, str) or wanted == size for wanted, size in zip(tensor.shape, shape, strict=True)
        )
        if not fits:
            raise InputError(f"input {tensor.name!r} must be {tensor}, got {describe(tensor.dtype, shape)}")
        for wanted, size in zip(tensor.shape, shape, strict=True):
            if isinstance(wanted, str):
                first_size, source = bound.setdefault(wanted, (size, tensor.name))
                if size != first_size:
                    raise InputError(
                        f"input {tensor.name!r} must be {tensor} with {wanted}={first_size} as in input {source!r}, "
                        f"got {describe(tensor.dtype, shape)}"
                    )
    return {dim.name: bound[dim.name][0] if dim.name in bound else dim.typical or 0 for dim in dimensions}


def replace_unread(manifest: Manifest, inputs: list[Array]) -> None:
    """An input that this run will not read may have any shape. Zeros that fit the others take its place."""
    flags = ((each, inputs[each.flag]) for each in manifest.conditional_inputs)
    unread = [each.input for each, flag in flags if flag.size == 1 and flag.item() != each.read_if]
    sizes: dict[int | str, int] = {}
    for number in (*unread, *set(range(len(inputs))).difference(unread)):
        sizes.update(zip(manifest.inputs[number].shape, inputs[number].shape, strict=False))
    sizes |= {dim.name: max(sizes.get(dim.name, 0), dim.min) for dim in manifest.dimensions}
    for number in unread:
        tensor = manifest.inputs[number]
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in tensor.shape)
        if inputs[number].shape != shape:
            inputs[number] = np.zeros(shape, tensor.dtype)


def check_out(tensors: Sequence[Tensor], shapes: Sequence[Shape], out: Mapping[str, Array]) -> None:
    if not isinstance(out, Mapping):
        raise InputError(f"out must be a dict of arrays by name, got {type(out).__name__}")
    wanted = {tensor.name: (tensor.dtype, shape) for tensor, shape in zip(tensors, shapes, strict=True)}
    for name, array in out.items():
        if name not in wanted:
            raise InputError(f"unknown output {name!r}; the model gives {list_tensors(tensors)}")
        dtype, shape = wanted[name]
        if not isinstance(array, np.ndarray):
            raise InputError(
                f"out[{name!r}] must be a NumPy array {describe(dtype, shape)}, got {type(array).__name__}"
            )
        if array.shape != shape or (array.dtype != dtype and array.dtype.name != dtype.name):
            raise InputError(
                f"out[{name!r}] must be {describe(dtype, shape)}, got {describe(array.dtype, array.shape)}"
            )
        if not array.flags.writeable:
            raise InputError(f"out[{name!r}] must be writable")
    for first, second in combinations(out, 2):
        if np.shares_memory(out[first], out[second]):
            raise InputError(f"out[{first!r}] and out[{second!r}] overlap")


def can_write_directly(tensor: Tensor, array: Array, inputs: Sequence[Array]) -> bool:
    if not (array.flags.carray and array.dtype == tensor.dtype):
        return False
    return not any(np.may_share_memory(array, source) for source in inputs)
