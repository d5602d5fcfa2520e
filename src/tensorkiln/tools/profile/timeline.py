"""When each thread worked on each step, read from the timers of a timed build."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from tensorkiln.compiler.pipeline import Compilation
from tensorkiln.core.dtypes import Array
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.memory import allocate_pages
from tensorkiln.runtime.native import OpenModel
from tensorkiln.runtime.runner import Runner


@dataclass(frozen=True)
class Timeline:
    """One run, in seconds from its start. The passes of a step in a loop are laid end to end, as if they were one."""

    starts: Array
    ends: Array
    """Both are `[thread, step]`, with NaN where a thread did no task."""
    step_seconds: Array
    """From the end of the step or the actions before to each step's own end."""
    control_seconds: Array
    """Of the actions just before each step: branching, looping and copying. With the steps they add up to the run."""
    calls: Array
    """How many times each step ran."""
    actions: Timeline | None = None
    """Beside a GPU, the same for each action of a split plan that copies or runs a subgraph."""

    @classmethod
    def of(cls, compilation: Compilation, timers: Array) -> Timeline:
        """From what a run wrote to `new_timers`."""
        plan = compilation.planned.plan
        if not compilation.target.device:
            return cls.of_timers(timers)
        steps, actions = (cls.of_events(part, plan.host is None) for part in np.split(timers, [len(plan.steps)]))
        return replace(steps, actions=actions)

    @classmethod
    def of_timers(cls, timers: Array) -> Self:
        """Those of a CPU."""
        waits, works = np.moveaxis(timers[len(timers) // 2 - 1 : -2], -1, 0)
        (elapsed, calls), control = timers[-2].T, timers[-1, :, 0]
        starts = np.where(works > 0, np.cumsum(control + elapsed) - elapsed + waits, np.nan)
        return cls(starts / 1e9, (starts + works) / 1e9, elapsed / 1e9, control / 1e9, calls.copy())

    @classmethod
    def of_events(cls, timers: Array, with_gaps: bool) -> Self:
        """Those of a GPU. The gaps between its kernels count only where nothing else runs in them."""
        calls = timers[:, 2].copy()
        starts, ends = np.where(calls > 0, timers[:, :2].T / 1e9, np.nan)[:, None]
        finished = np.maximum.accumulate(np.nan_to_num(ends[0]))
        seconds = np.diff(finished, prepend=0) if with_gaps else np.nan_to_num(ends[0] - starts[0])
        return cls(starts, ends, seconds, np.zeros(len(calls)), calls)

    @property
    def busy_seconds(self) -> Array:
        """For each step, summed over the threads."""
        return np.asarray(np.nansum(self.ends - self.starts, axis=0))


def new_timers(compilation: Compilation, threads: int) -> Array:
    """The nanoseconds that `tk_timer` in runtime/c/job.h describes, or `TK_TIMER_FIELDS` in device_context.c."""
    plan = compilation.planned.plan
    if compilation.target.device:
        return np.zeros((len(plan.steps) + len(plan.actions), 3), np.int64)
    return np.zeros((2 * threads + 2, len(plan.steps), 2), np.int64)


class TimedModel(AbstractContextManager["TimedModel"]):
    """Runs a compilation that was built with `timed` on one feed, again and again."""

    def __init__(self, compilation: Compilation, feed: Mapping[str, Array], threads: int) -> None:
        manifest = compilation.bundle.manifest
        self._inputs = arguments.as_inputs(manifest.inputs, feed)
        self._native = OpenModel(compilation.bundle, threads)
        self._context = self._native.new_context()
        self._room: dict[str, Array] = {}
        self.outputs = Runner(manifest, self._new_output).run(self._context, self._inputs)
        # Every later run appends to a cache's buffer at the same place.
        self._room |= {manifest.outputs[cache.output].name: self._inputs[cache.input] for cache in manifest.caches}
        self._destinations = [self._room[tensor.name] for tensor in manifest.outputs]
        symbols = compilation.planned.symbols
        sizes = self._native.sizes(self._context, len(symbols))
        self.dimensions = {symbol.name: size for symbol, size in zip(symbols, sizes, strict=True)}
        self._timers = new_timers(compilation, threads)
        self._read = partial(Timeline.of, compilation)
        self._native.record(self._context, self._timers)

    @property
    def device_name(self) -> str:
        """Of a model on a GPU."""
        return self._native.device_name

    def _new_output(self, tensor: Tensor, shape: tuple[int, ...]) -> Array:
        room = allocate_pages(math.prod(shape) * tensor.dtype.itemsize).view(tensor.dtype).reshape(shape)
        self._room[tensor.name] = room
        return room

    def run(self) -> Timeline:
        self._timers[:] = 0
        self._context.run(self._inputs, self._destinations)
        return self._read(self._timers)

    def __exit__(self, *exception: object) -> None:
        self._native.close()
