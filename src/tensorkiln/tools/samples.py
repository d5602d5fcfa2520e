"""Plausible inputs for a model, when the user has none at hand."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.runtime.arguments import as_input, bind_dimensions, in_order, list_tensors
from tensorkiln.runtime.manifest import Manifest, Tensor

_SMALL_VOCABULARY = 100


def complete_inputs(manifest: Manifest, given: dict[str, Array]) -> dict[str, Array]:
    """`given`, checked, and a sample for each other input. Dimensions that `given` leaves open are typical."""
    tensors = {tensor.name: tensor for tensor in manifest.inputs}
    in_order(tensors, dict.fromkeys(tensors) | given)
    given = {name: as_input(tensors[name], array) for name, array in with_declared_types(manifest, given).items()}
    sizes = bind_dimensions(manifest.dimensions, [tensors[name] for name in given], [a.shape for a in given.values()])
    random = np.random.default_rng(0)
    return {name: given[name] if name in given else _sample(tensor, sizes, random) for name, tensor in tensors.items()}


@contextmanager
def blaming_samples(inputs: Mapping[str, Array], given: Collection[str]) -> Iterator[None]:
    """Around a model's first run on `complete_inputs`. If it fails, the cause may be a guess and not the model."""
    try:
        yield
    except (InputError, RunError) as error:
        if not (samples := tensors_of({name: array for name, array in inputs.items() if name not in given})):
            raise
        raise type(error)(
            f"{error}\nThese inputs were generated, and may not suit the model: {list_tensors(samples)}. "
            "Set their sizes with --shape when compiling, or give real ones with --input."
        ) from error


def with_declared_types(manifest: Manifest, given: Mapping[str, Array]) -> dict[str, Array]:
    """NumPy's files have no name for bfloat16 and its like, and hold them as raw bytes."""
    declared = {tensor.name: tensor.dtype for tensor in manifest.inputs if tensor.dtype.isbuiltin != 1}
    return {
        name: array.view(declared[name]) if name in declared and array.dtype == f"V{declared[name].itemsize}" else array
        for name, array in given.items()
    }


def tensors_of(arrays: Mapping[str, Array]) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, array.dtype, array.shape) for name, array in arrays.items())


def _sample(tensor: Tensor, sizes: dict[str, int], random: np.random.Generator) -> Array:
    """Narrow integers are pixels or levels. Wider ones are mostly indices or masks, and only their names tell which."""
    shape = tuple(sizes[size] if isinstance(size, str) else size for size in tensor.shape)
    name = tensor.name.lower()
    values: object
    if "mask" in name:
        values = 1
    elif DType(tensor.dtype.name).is_float:
        values = random.random(shape)
    elif tensor.dtype in (np.uint8, np.int8, np.int16):
        values = random.integers(np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max + 1, size=shape)
    elif "type" in name or "segment" in name:
        values = 0
    elif "position" in name and shape:
        values = np.arange(shape[-1])
    elif "ids" in name or "token" in name:
        values = random.integers(_SMALL_VOCABULARY, size=shape)
    else:
        values = 1
    return np.full(shape, values, tensor.dtype)
