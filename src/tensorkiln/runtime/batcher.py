"""Gathers a server's single requests into batches."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.padding import Kind, Padding

Result: TypeAlias = Array | tuple[Array, ...] | dict[str, Array]


class _Request(NamedTuple):
    inputs: list[Array]
    kind: Kind
    elements: int
    is_by_name: bool
    deadline: float
    future: Future[Result]


class Batcher:
    """Runs the requests of many threads through one model, whose first axis is the batch in every input and output.

    Args:
        max_size: A batch runs as soon as this many requests that fit together wait. If the model's batch is fixed, it
            is the limit, and a short batch is filled up.
        max_delay: Or else once the oldest has waited for this many seconds.
        capacity: How many requests may wait. Beyond that, `submit` blocks.
        pad: The dimensions in which the requests of a batch may differ. Shorter ones are padded at the end, and their
            results cut back. The model must ignore the padding, as it does where an attention mask is zero.
        fill: What to pad with, by input name. The default is zero.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_size: int = 8,
        max_delay: float = 0.005,
        capacity: int = 64,
        pad: str | Iterable[str] = (),
        fill: Mapping[str, float] | None = None,
    ) -> None:
        if not all(isinstance(n, int | np.integer) and n >= 1 for n in (max_size, capacity)):
            raise InputError(f"max_size and capacity must be ints from 1, not {max_size!r} and {capacity!r}")
        if not (isinstance(max_delay, int | float) and 0 <= max_delay <= threading.TIMEOUT_MAX):
            raise InputError(f"max_delay must be a number of seconds, not {max_delay!r}")
        tensors = (*model.inputs, *model.outputs)
        batch, *others = {tensor.shape[0] if tensor.shape else 0 for tensor in tensors}
        is_repeated = isinstance(batch, str) and any(batch in tensor.shape[1:] for tensor in tensors)
        if others or batch == 0 or is_repeated or not model.inputs:
            raise InputError(
                f"every input and output must have one batch axis, as its first: {arguments.list_tensors(tensors)}"
            )
        self._model, self._max_delay, self._capacity = model, max_delay, capacity
        self._fixed_size = batch if isinstance(batch, int) else 0
        self._max_size = min(max_size, capacity, self._fixed_size or max_size)
        self._items = [Tensor(tensor.name, tensor.dtype, tensor.shape[1:]) for tensor in model.inputs]
        self._items_by_name = {item.name: item for item in self._items}
        self._padding = Padding(model, pad, fill or {})
        self._is_closed, self._changed = False, threading.Condition()
        self._start()

    def _start(self) -> None:
        self._waiting: list[_Request] = []
        self._thread = threading.Thread(target=self._serve, name="tensorkiln-batcher", daemon=True)
        self._thread.start()

    def submit(self, *inputs: ArrayLike | Mapping[str, ArrayLike], timeout: float | None = None) -> Future[Result]:
        """Queue a copy of one request, without the batch axis: the model's inputs in order, or one dict of them.

        Raises `queue.Full` if there is no room within `timeout` seconds, and `InputError` if the inputs do not fit.
        """
        feed = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Mapping) else None
        values = inputs if feed is None else arguments.in_order(self._items_by_name, feed)
        if len(values) != len(self._items):
            raise InputError(f"got {len(values)} inputs; a request has {arguments.list_tensors(self._items)}")
        arrays = [arguments.as_input(item, value).copy() for item, value in zip(self._items, values, strict=True)]
        shapes = [array.shape for array in arrays]
        arguments.bind_dimensions((), self._items, shapes)
        kind, elements = self._padding.kind_of(shapes), sum(array.size for array in arrays)
        future: Future[Result] = Future()
        with self._changed:
            if not (self._is_closed or self._thread.is_alive()):  # A forked child inherits no threads.
                self._start()
            if not self._changed.wait_for(lambda: self._is_closed or len(self._waiting) < self._capacity, timeout):
                raise queue.Full(f"{self._capacity} requests are waiting")
            if self._is_closed:
                raise RunError("the batcher is closed")
            deadline = time.monotonic() + self._max_delay
            self._waiting.append(_Request(arrays, kind, elements, feed is not None, deadline, future))
            self._changed.notify_all()
        return future

    def __call__(self, *inputs: ArrayLike | Mapping[str, ArrayLike]) -> Result:
        """Submit a request and wait for its only output, or a tuple of them. A dict of inputs gives one of outputs."""
        return self.submit(*inputs).result()

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """As `Model.run` is called."""
        arguments.in_order(self._items_by_name, inputs)  # For its error, if they are not a dict.
        return cast("dict[str, Array]", self(inputs))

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
        groups: dict[Kind, list[_Request]] = {}
        for request in self._waiting:
            groups.setdefault(request.kind, []).append(request)
        is_urgent = self._is_closed or len(self._waiting) >= self._capacity
        for group in groups.values():
            if is_urgent or len(group) >= self._max_size or group[0].deadline <= time.monotonic():
                # Those nearest in size need the least padding.
                oldest = group[0].elements
                return sorted(group, key=lambda request: abs(request.elements - oldest))[: self._max_size]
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
        given = self._model(*self._padding.stack([request.inputs for request in filled]))
        outputs = given if isinstance(given, tuple) else (given,)
        return [self._result(request, [x[place] for x in outputs]) for place, request in enumerate(batch)]

    def _result(self, request: _Request, rows: Sequence[Array]) -> Result:
        parts = self._padding.result_parts(self._fixed_size or 1, [x.shape for x in request.inputs])
        # Copies, so that a result that is kept does not keep its whole batch.
        arrays = [np.array(row[part]) for row, part in zip(rows, parts, strict=True)]
        if request.is_by_name:
            return {tensor.name: array for tensor, array in zip(self._model.outputs, arrays, strict=True)}
        return arrays[0] if len(arrays) == 1 else tuple(arrays)
