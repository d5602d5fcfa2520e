"""Latency against throughput: the model compiled and timed at several batch sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.frontend.source import Source
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.model import Model
from tensorkiln.support.timing import latency, repeat


@dataclass(frozen=True)
class BatchTiming:
    batch: int
    seconds: float
    items_per_second: float


def time_batch(
    source: Source, options: Options, inputs: Mapping[str, Array], batch: int, threads: int, seconds: float
) -> BatchTiming:
    """`inputs` hold `batch` items. The build has fixed shapes and no timers."""
    shapes = {name: array.shape for name, array in inputs.items()}
    try:
        bundle = build(source, replace(options, shapes=shapes, timed=False))
    except ModelError as error:
        raise ModelError(f"the model does not take a batch of {batch}: {error}") from error
    with Model(bundle, threads) as model:
        typical = median(repeat(lambda: latency(model.run, inputs), seconds))
    return BatchTiming(batch, typical, batch / typical)


def with_batch(tensors: Sequence[Tensor], feed: Mapping[str, Array], batch: int) -> dict[str, Array]:
    """`feed`, repeated or cut along its batch axes."""
    resized = dict(feed)
    for name, axis in _batch_axes(tensors, feed):
        rows = np.moveaxis(resized[name], axis, 0)
        resized[name] = np.moveaxis(np.resize(rows, (batch, *rows.shape[1:])), 0, axis).copy()
    return resized


def _batch_axes(tensors: Sequence[Tensor], feed: Mapping[str, Array]) -> list[tuple[str, int]]:
    """Those named so. Or else the first axis of the first input that has axes, and of each that agrees with it."""
    if named := [(t.name, axis) for t in tensors for axis, size in enumerate(t.shape) if "batch" in str(size).lower()]:
        return named
    lengths = [array.shape[:1] for array in feed.values() if array.ndim]
    if not lengths:
        raise InputError("the model has no input with an axis that could be the batch")
    return [(name, 0) for name, array in feed.items() if array.shape[:1] == lengths[0]]
