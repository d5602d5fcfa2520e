"""A measurer on a worker of a Dask cluster. The search and the records stay on this machine."""

import os
import threading
import time
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.records import Scope
from tensorkiln.core.dtypes import Array
from tensorkiln.core.target import find_target
from tensorkiln.tools.cluster import on_worker
from tensorkiln.tools.cluster.connection import Cluster, ClusterError, Node, WorkerLostError
from tensorkiln.tools.model_files import ModelFiles
from tensorkiln.tools.tune.measurer import start_measurer
from tensorkiln.tools.worker import Worker

_IDLE_SECONDS = 600.0
"""A measurer that gets no request for this long has lost its client."""
_MOST_LOSSES = 3


class ClusterMeasurer(AbstractContextManager["ClusterMeasurer"]):
    """Stays on one worker, since only times from one machine can be compared. If that is lost, its like takes over."""

    def __init__(
        self, cluster: Cluster, source: str, options: Options, given: dict[str, Array], threads: int | None
    ) -> None:
        self._cluster, self._files, self._target = cluster, ModelFiles.of(source), options.target
        self._node, self._name, self._is_open = self._choose(None), os.urandom(8).hex(), False
        self.threads = threads or self._node.machine.cpus
        self.scope = cluster.call(self._node, partial(_scope, options.target, options.strict_math))
        self._arguments = (options, given, self.threads)

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        for _ in range(_MOST_LOSSES):
            try:
                if not self._is_open:
                    source = self._cluster.send(self._node, self._files)
                    self._cluster.call(self._node, partial(_open, self._name, source, *self._arguments))
                    self._is_open = True
                # Holding all of the worker's memory keeps builds from running there and disturbing the times.
                request = partial(_call, self._name, method, arguments, timeout)
                return self._cluster.call(self._node, request, self._node.memory)
            except WorkerLostError:
                self._node, self._is_open = self._choose(self._node), False
        raise ClusterError(f"{_MOST_LOSSES} workers were lost in the same measurement")

    def __exit__(self, *exception: object) -> None:
        self._cluster.tell(self._node, partial(_close, self._name))

    def _choose(self, lost: Node | None) -> Node:
        """Records for this machine's CPU are of most use here, so a worker that has it comes first."""
        cpu = (lost.machine if lost else on_worker.describe()).cpu
        while True:
            nodes = [node for node in self._cluster.nodes() if node.machine.cpu and node.takes(self._target)]
            alike = [node for node in nodes if node.machine.cpu == cpu]
            if candidates := alike if alike or lost else nodes:
                return max(candidates, key=lambda node: node.memory)
            if not self._cluster.expects_workers:
                raise ClusterError(f"no worker {f'with the CPU {cpu} ' if lost else ''}takes the target {self._target}")
            time.sleep(0.1)


class _Hosted:
    """A measurer as a Dask worker keeps it between tasks."""

    def __init__(self, name: str, worker: Worker) -> None:
        self._name, self._worker, self._lock = name, worker, threading.Lock()
        self._timer = self._start_timer()

    def call(self, method: str, arguments: tuple[object, ...], timeout: float | None) -> Any:
        with self._lock:  # A request that Ctrl-C gave up on may still be running.
            self._timer.cancel()
            try:
                return self._worker.call(method, *arguments, timeout=timeout)
            finally:
                self._timer = self._start_timer()

    def close(self) -> None:
        self._timer.cancel()
        self._worker.stop()

    def _start_timer(self) -> threading.Timer:
        timer = threading.Timer(_IDLE_SECONDS, _close, [self._name])
        timer.daemon = True
        timer.start()
        return timer


_hosted: dict[str, _Hosted] = {}


def _scope(target: str, strict_math: bool) -> Scope:
    return Scope.here(find_target(target), strict_math)


def _open(name: str, *arguments: object) -> None:
    _hosted[name] = _Hosted(name, start_measurer(*arguments))


def _call(name: str, method: str, arguments: tuple[object, ...], timeout: float | None) -> Any:
    return _hosted[name].call(method, arguments, timeout)


def _close(name: str) -> None:
    if hosted := _hosted.pop(name, None):
        hosted.close()
