"""Calibration data, checked and cut into the feeds of single runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from tensorkiln.core.dtypes import Array, dtype_of
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.frontend.inputs import InputOptions, SizeOption
from tensorkiln.frontend.onnx.tensors import read_input
from tensorkiln.graph.graph import Graph
from tensorkiln.runtime.arguments import bind_dimensions, in_order
from tensorkiln.runtime.manifest import Tensor, describe

Feed: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class DataFile:
    """It is read again for each pass over the data, so a folder need not fit in memory."""

    path: Path
    read: Callable[[], Mapping[str, Array]]
    in_folder: bool = True
    """Then it may hold one sample, without a batch axis."""


def input_tensors(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[SizeOption]] | None) -> list[Tensor]:
    if not graph.input:
        raise ModelError("the model has no inputs, so there is nothing to calibrate")
    options = InputOptions(shapes, None)
    options.check_names([value.name for value in graph.input])
    inputs = options.bind(Graph(), [read_input(value) for value in graph.input])
    return [
        Tensor(name, value.dtype.numpy, tuple(size if isinstance(size, int) else str(size) for size in value.shape))
        for name, value in inputs.items()
    ]


class Samples:
    """The feeds, any number of times over. All the data is checked when this is made."""

    def __init__(self, inputs: Sequence[Tensor], files: Sequence[DataFile]) -> None:
        self._inputs, self._files = {tensor.name: tensor for tensor in inputs}, files
        self._runs = 0
        self.shapes: dict[str, tuple[int | str, ...]] = {}
        """The inputs' shapes, with each size fixed unless it varies in the data."""
        for feed in self:
            self._runs += 1
            for name, array in feed.items():
                sizes = zip(self.shapes.get(name, array.shape), array.shape, self._inputs[name].shape, strict=True)
                self.shapes[name] = tuple(size if size == seen else declared for seen, size, declared in sizes)
        if not self._runs:
            raise InputError("the calibration data holds no samples")

    def __len__(self) -> int:
        return self._runs

    def __iter__(self) -> Iterator[Feed]:
        waiting: dict[str, list[Array]] = {name: [] for name in self._inputs}
        for file in self._files:
            arrays = file.read()
            try:
                for name, pieces in self._cut(arrays, file.in_folder).items():
                    waiting[name] += pieces
                yield from self._whole_feeds(waiting)
            except InputError as error:
                raise InputError(f"calibration data {file.path}: {error}") from None
        if any(waiting[name] for name, tensor in self._inputs.items() if tensor.shape):
            yield self._last_feed(waiting)

    def _cut(self, arrays: Mapping[str, Array], may_be_one: bool) -> dict[str, list[Array]]:
        given = dict(zip(self._inputs, map(np.asarray, in_order(self._inputs, arrays)), strict=True))
        pieces = {name: _pieces(self._inputs[name], array, may_be_one) for name, array in given.items()}
        runs = {name: len(pieces[name]) / _per_run(self._inputs[name], pieces[name][0]) for name in given}
        # A scalar, such as a sample rate, may be given once for all.
        for name in (name for name, array in given.items() if array.ndim == 0):
            runs[name] = count = int(np.ceil(max(runs.values())))
            pieces[name] *= count
        if len({count for name, count in runs.items() if given[name].ndim}) > 1:
            shapes = ", ".join(f"{name!r} is {list(array.shape)}" for name, array in given.items())
            raise InputError(f"the inputs have different numbers of samples: {shapes}")
        return pieces

    def _whole_feeds(self, waiting: dict[str, list[Array]]) -> Iterator[Feed]:
        """Takes their pieces out of `waiting`."""
        while all(own and len(own) >= _per_run(self._inputs[name], own[0]) for name, own in waiting.items()):
            counts = {name: _per_run(self._inputs[name], own[0]) for name, own in waiting.items()}
            yield self._joined({name: waiting[name][:count] for name, count in counts.items()})
            for name, count in counts.items():
                del waiting[name][:count]

    def _last_feed(self, waiting: dict[str, list[Array]]) -> Feed:
        """Too few samples are left for a batch, so they are repeated."""
        if not all(waiting.values()):
            raise InputError("the calibration data's inputs have different numbers of samples")
        counts = {name: _per_run(self._inputs[name], own[0]) for name, own in waiting.items()}
        return self._joined({name: (own * counts[name])[: counts[name]] for name, own in waiting.items()})

    def _joined(self, pieces: Mapping[str, list[Array]]) -> Feed:
        feed = {}
        for name, own in pieces.items():
            if len(shapes := {piece.shape for piece in own}) > 1:
                raise InputError(f"the samples of {name!r} in one batch differ in shape: {sorted(map(list, shapes))}")
            feed[name] = np.concatenate(own, _batch_axis(self._inputs[name])) if len(own) > 1 else own[0]
        bind_dimensions([], list(self._inputs.values()), [array.shape for array in feed.values()])
        return feed


def _batch_axis(tensor: Tensor) -> int:
    return next((axis for axis, size in enumerate(tensor.shape) if "batch" in str(size).lower()), 0)


def _per_run(tensor: Tensor, piece: Array) -> int:
    """How many such pieces make the input."""
    size = tensor.shape[_batch_axis(tensor)] if tensor.shape else 1
    return size // piece.shape[_batch_axis(tensor)] if tensor.shape and isinstance(size, int) else 1


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(isinstance(w, str) or w == s for s, w in zip(shape, wanted, strict=True))


def _pieces(tensor: Tensor, array: Array, may_be_one: bool) -> list[Array]:
    """Whole inputs, or single samples with a batch axis of 1."""
    got = f"{tensor.name!r} is {describe(array.dtype, array.shape)}"
    if not array.size:
        raise InputError(f"{got}, which is empty")
    if array.dtype.name != tensor.dtype.name:
        raise InputError(f"{got}, but the input is {tensor}; save it as {tensor.dtype.name}")
    if dtype_of(np.empty(0, tensor.dtype)).is_float and not (finite := np.isfinite(array)).all():
        place = [int(index) for index in np.unravel_index(finite.argmin(), array.shape)]
        raise InputError(f"{tensor.name!r} holds {'NaN' if np.isnan(array[*place]) else 'infinity'} at {place}")
    axis = _batch_axis(tensor)
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    if _fits(array.shape, ("N", *tensor.shape)):
        return [array[run, ...] for run in range(len(array))]
    if not tensor.shape and not array.shape:
        return [array]
    # A vector of fixed length is taken for features, which are not to be repeated to fill it.
    is_vector = len(tensor.shape) == 1 and isinstance(tensor.shape[0], int) and array.size % tensor.shape[0]
    if tensor.shape and _fits(array.shape, (*before, "N", *after)) and not is_vector:
        return np.split(array, array.shape[axis], axis)
    if may_be_one and len(tensor.shape) > 1 and _fits(array.shape, (*before, *after)):
        return [np.expand_dims(array, axis)]
    forms = [*([(*before, "N", *after)] if len(tensor.shape) > 1 else []), ("N", *tensor.shape)]
    wanted = " or ".join(describe(tensor.dtype, form) for form in forms)
    raise InputError(f"{got}, but the input is {tensor}, so N samples are {wanted}")
