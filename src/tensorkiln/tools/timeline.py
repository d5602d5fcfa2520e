"""When each thread worked on each step, read from the timers of a timed build."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tensorkiln.compiler import Compilation
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.plan.plan import Verb
from tensorkiln.runtime import arguments
from tensorkiln.runtime.capacity import run_with_room
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.memory import allocate_pages
from tensorkiln.runtime.native import OpenModel


@dataclass(frozen=True)
class Timeline:
    """One run, in seconds from its start. The arrays are `[thread, step]`, with NaN where a thread did no task."""

    starts: Array
    ends: Array

    @classmethod
    def of_marks(cls, marks: Array) -> Self:
        """From the nanoseconds `[thread, step, 2]` that a run wrote over zeros."""
        seconds = np.where(marks[..., 1:] > 0, (marks - marks.max(initial=0)) / 1e9, np.nan)
        first = np.fmin.reduce(seconds, axis=None, initial=np.inf)
        return cls(seconds[..., 0] - first, seconds[..., 1] - first)

    @property
    def step_seconds(self) -> Array:
        """From the end of the step before to each step's own end, so that they add up to the run."""
        finished = np.maximum.accumulate(np.nan_to_num(self.ends).max(axis=0, initial=0))
        return np.diff(finished, prepend=0)

    @property
    def busy_seconds(self) -> Array:
        """For each step, summed over the threads."""
        return np.asarray(np.nansum(self.ends - self.starts, axis=0))


def check_timeable(compilation: Compilation) -> None:
    if any(action.verb == Verb.JUMP and action.a <= n for n, action in enumerate(compilation.planned.plan.actions)):
        raise UnsupportedError("the kernels of a model with a loop cannot be timed; bench times the whole of it")


class TimedModel:
    """Runs a compilation that was built with `timed` on one feed, again and again."""

    def __init__(self, compilation: Compilation, feed: Mapping[str, Array], threads: int) -> None:
        manifest = compilation.bundle.manifest
        values = arguments.in_order({tensor.name: tensor for tensor in manifest.inputs}, feed)
        self._inputs = [*map(arguments.as_input, manifest.inputs, values)]
        check_timeable(compilation)
        self._native = OpenModel(compilation.bundle, threads)
        self._context = self._native.new_context()
        self._room: dict[str, Array] = {}
        self.outputs = run_with_room(self._context, manifest, self._inputs, self._new_output)
        symbols = compilation.planned.symbols
        sizes = self._native.sizes(self._context, len(symbols))
        self.dimensions = {symbol.name: size for symbol, size in zip(symbols, sizes, strict=True)}
        self._marks = np.zeros((threads, len(compilation.planned.plan.steps), 2), np.int64)
        self._native.record(self._context, self._marks)

    @property
    def device_name(self) -> str:
        """Of a model on a GPU."""
        return self._native.device_name

    def _new_output(self, tensor: Tensor, shape: tuple[int, ...]) -> Array:
        room = allocate_pages(math.prod(shape) * tensor.dtype.itemsize).view(tensor.dtype).reshape(shape)
        self._room[tensor.name] = room
        return room

    def run(self) -> Timeline:
        self._marks[:] = 0
        self._context.run(self._inputs, list(self._room.values()))
        return Timeline.of_marks(self._marks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._native.close()
