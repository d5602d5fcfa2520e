"""Making requests of different lengths one batch, and cutting each one's results back."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Shape, Tensor
from tensorkiln.runtime.model import Model

Kind: TypeAlias = tuple[int, ...]
"""The sizes that are not padded. Requests of one kind may share a batch."""


class Padding:
    """Shapes and arrays here are those of one request, so they have no batch axis."""

    def __init__(self, model: Model, dimensions: str | Iterable[str], fill: Mapping[str, float]) -> None:
        self._model, self._padded = model, {dimensions} if isinstance(dimensions, str) else set(dimensions)
        known = {size for tensor in model.inputs for size in tensor.shape[1:] if isinstance(size, str)}
        if unknown := self._padded - known:
            raise InputError(
                f"cannot pad along {min(map(repr, unknown))}, which is no dimension after the batch axis of "
                + arguments.list_tensors(model.inputs)
            )
        if unknown := fill.keys() - {tensor.name for tensor in model.inputs}:
            raise InputError(
                f"fill names {min(map(repr, unknown))}; the model takes {arguments.list_tensors(model.inputs)}"
            )
        self._fills = [arguments.as_input(tensor, fill.get(tensor.name, False)) for tensor in model.inputs]
        for output in model.outputs if self._padded else ():
            self._check_can_cut(output)

    def _check_can_cut(self, output: Tensor) -> None:
        """A cut keeps the start of each axis. Where one joins several dimensions, the padding may be in its middle."""
        given = {size for tensor in self._model.inputs for size in tensor.shape if isinstance(size, str)}
        # A dimension's name may be any text, and part of another's.
        name = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, sorted(given, key=len, reverse=True)))})(?!\w)")
        for formula in {size for size in output.shape[1:] if isinstance(size, str)} - given:
            names = {*name.findall(formula)} - {output.shape[0]}
            if self._model._resources().bundle.manifest.measures_sizes:
                reason = "whose size may depend on the data"
            elif len(names) > 1 and names & self._padded:
                reason = f"one of whose axes joins {' and '.join(sorted(names))}"
            else:
                continue
            raise InputError(f"cannot cut padding from {output.name!r}: {output}, {reason}")

    def kind_of(self, shapes: Sequence[Shape]) -> Kind:
        declared = (name for tensor in self._model.inputs for name in tensor.shape[1:])
        sizes = zip(declared, (size for shape in shapes for size in shape), strict=True)
        return tuple(size for name, size in sizes if name not in self._padded)

    def result_parts(self, batch_size: int, shapes: Sequence[Shape]) -> list[tuple[slice, ...]]:
        """For each output, the part that the request would get alone. Raises InputError if alone it would."""
        if not self._padded:
            return [()] * len(self._model.outputs)
        alone = self._model._output_shapes([(batch_size, *shape) for shape in shapes])
        return [tuple(map(slice, shape[1:])) for shape in alone]

    def stack(self, requests: Sequence[Sequence[Array]]) -> list[Array]:
        """The model's inputs."""
        return [*map(_stack_padded, zip(*requests, strict=True), self._fills)]


def _stack_padded(arrays: Sequence[Array], fill: Array) -> Array:
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1:
        return np.stack(arrays)
    batch = np.full((len(arrays), *map(max, *shapes)), fill)
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch
