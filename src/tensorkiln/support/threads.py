"""An executor that works for as long as the process does.

The standard one refuses all work once the main thread has returned, although a server's other threads go on.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Threads(Executor):
    """Starts jobs in order, up to `most` at once. It has no threads while idle, so it may then be dropped or forked."""

    def __init__(self, most: int) -> None:
        self._most, self._running = most, 0
        self._queued: deque[tuple[Future[Any], Callable[[], object]]] = deque()
        self._changed = threading.Condition()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future: Future[_T] = Future()
        with self._changed:
            if self._running < self._most:
                threading.Thread(target=self._work, name="tensorkiln-worker").start()
                self._running += 1
            self._queued.append((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            for future, _ in self._queued if cancel_futures else ():
                future.cancel()
            if wait:
                self._changed.wait_for(lambda: not self._running)

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._queued:
                    self._running -= 1
                    self._changed.notify_all()
                    return
                future, job = self._queued.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
