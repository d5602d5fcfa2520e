"""Latency against throughput: the model compiled and timed at several batch sizes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from tensorkiln.compiler import Options, build
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.frontend.source import Source
from tensorkiln.runtime.model import Model
from tensorkiln.tools.profile.measure import repeat


@dataclass(frozen=True)
class BatchTiming:
    batch: int
    seconds: float
    items_per_second: float


def time_batch(
    source: Source, options: Options, feed: Mapping[str, Array], batch: int, threads: int, seconds: float
) -> BatchTiming:
    """The build has fixed shapes and no timers."""
    inputs = with_batch(feed, batch)
    shapes = {name: array.shape for name, array in inputs.items()}
    try:
        bundle = build(source, replace(options, shapes=shapes, timed=False))
    except ModelError as error:
        raise ModelError(f"the model does not take a batch of {batch}: {error}") from error
    with Model(bundle, threads) as model:

        def latency() -> float:
            start = time.perf_counter()
            model.run(inputs)
            return time.perf_counter() - start

        typical = median(repeat(latency, seconds))
    return BatchTiming(batch, typical, batch / typical)


def with_batch(feed: Mapping[str, Array], batch: int) -> dict[str, Array]:
    """The batch is the first axis of the first input that has axes, and of every input that agrees with it there."""
    lengths = [array.shape[:1] for array in feed.values() if array.ndim]
    if not lengths:
        raise InputError("the model has no input with an axis that could be the batch")
    return {
        name: np.resize(array, (batch, *array.shape[1:])) if array.shape[:1] == lengths[0] else array
        for name, array in feed.items()
    }
