"""Gathers a server's single requests into batches."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.model import Model

Result: TypeAlias = Array | tuple[Array, ...]


class _Request(NamedTuple):
    inputs: list[Array]
    shapes: list[tuple[int, ...]]
    deadline: float
    future: Future[Result]


class Batcher:
    """Runs the requests of many threads through one model, whose first axis is the batch in every input and output.

    Args:
        max_size: A batch runs as soon as this many requests of equal shapes wait. If the model's batch is fixed, it is
            the limit, and a short batch is filled up.
        max_delay: Or else once the oldest has waited for this many seconds.
        capacity: How many requests may wait. Beyond that, `submit` blocks.
    """

    def __init__(self, model: Model, *, max_size: int = 8, max_delay: float = 0.005, capacity: int = 64) -> None:
        if not all(isinstance(n, int | np.integer) and n >= 1 for n in (max_size, capacity)):
            raise InputError(f"max_size and capacity must be ints from 1, not {max_size!r} and {capacity!r}")
        if not (isinstance(max_delay, int | float) and 0 <= max_delay <= threading.TIMEOUT_MAX):
            raise InputError(f"max_delay must be a number of seconds, not {max_delay!r}")
        tensors = (*model.inputs, *model.outputs)
        batch, *others = {tensor.shape[0] if tensor.shape else 0 for tensor in tensors}
        if others or batch == 0 or not model.inputs:
            raise InputError(
                f"every input and output must start with one batch axis: {arguments.list_tensors(tensors)}"
            )
        self._model, self._max_delay, self._capacity = model, max_delay, capacity
        self._fixed_size = batch if isinstance(batch, int) else 0
        self._max_size = min(max_size, capacity, self._fixed_size or max_size)
        self._items = [Tensor(tensor.name, tensor.dtype, tensor.shape[1:]) for tensor in model.inputs]
        self._waiting: list[_Request] = []
        self._is_closed, self._changed = False, threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="tensorkiln-batcher", daemon=True)
        self._thread.start()

    def submit(self, *inputs: ArrayLike, timeout: float | None = None) -> Future[Result]:
        """Queue a copy of one request: the model's inputs in order, without the batch axis.

        Raises `queue.Full` if there is no room within `timeout` seconds, and `InputError` if the inputs do not fit.
        """
        if len(inputs) != len(self._items):
            raise InputError(f"got {len(inputs)} inputs; a request has {arguments.list_tensors(self._items)}")
        arrays = [arguments.as_input(item, value) for item, value in zip(self._items, inputs, strict=True)]
        shapes = [array.shape for array in arrays]
        arguments.bind_dimensions((), self._items, shapes)
        future: Future[Result] = Future()
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_closed or len(self._waiting) < self._capacity, timeout):
                raise queue.Full(f"{self._capacity} requests are waiting")
            if self._is_closed:
                raise RunError("the batcher is closed")
            self._waiting.append(
                _Request([x.copy() for x in arrays], shapes, time.monotonic() + self._max_delay, future)
            )
            self._changed.notify_all()
        return future

    def __call__(self, *inputs: ArrayLike) -> Result:
        """Submit a request and wait for its only output, or a tuple of them."""
        return self.submit(*inputs).result()

    def close(self) -> None:
        """Finish the requests that wait, and refuse new ones. The model stays open."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serve(self) -> None:
        while batch := self._next_batch():
            if wanted := [request for request in batch if request.future.set_running_or_notify_cancel()]:
                self._answer(wanted)

    def _next_batch(self) -> list[_Request]:
        """Empty once the batcher is closed and nothing waits."""
        with self._changed:
            while not (batch := self._ready()):
                if self._is_closed:
                    return []
                self._changed.wait(self._waiting[0].deadline - time.monotonic() if self._waiting else None)
            taken = {request.future for request in batch}
            self._waiting = [request for request in self._waiting if request.future not in taken]
            self._changed.notify_all()
            return batch

    def _ready(self) -> list[_Request]:
        """The requests that go with the oldest if its time is up, or else any full batch."""
        groups: dict[tuple[tuple[int, ...], ...], list[_Request]] = {}
        for request in self._waiting:
            groups.setdefault(tuple(request.shapes), []).append(request)
        is_urgent = self._is_closed or len(self._waiting) >= self._capacity
        for group in groups.values():
            if is_urgent or len(group) >= self._max_size or group[0].deadline <= time.monotonic():
                return group[: self._max_size]
        return []

    def _answer(self, batch: Sequence[_Request]) -> None:
        try:
            results = self._run(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
            else:  # Halving finds the requests that are to blame in few runs.
                self._answer(batch[: len(batch) // 2])
                self._answer(batch[len(batch) // 2 :])
        else:
            for request, result in zip(batch, results, strict=True):
                request.future.set_result(result)

    def _run(self, batch: Sequence[_Request]) -> list[Result]:
        filled = [*batch, *itertools.repeat(batch[0], self._fixed_size - len(batch))]
        outputs = self._model(*map(np.stack, zip(*(request.inputs for request in filled), strict=True)))
        # Copies, so that a result that is kept does not keep its whole batch.
        if isinstance(outputs, tuple):
            return [tuple(np.array(output[place]) for output in outputs) for place in range(len(batch))]
        return [np.array(outputs[place]) for place in range(len(batch))]
