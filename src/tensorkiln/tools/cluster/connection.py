"""The client's side. Every task is pinned to the worker that has its files, so a lost worker is dealt with here."""

import logging
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, TypeVar

from tensorkiln.compiler.identity import compiler_identity
from tensorkiln.core.errors import TensorkilnError
from tensorkiln.toolchain.cache import key_of
from tensorkiln.tools.cluster import on_worker
from tensorkiln.tools.cluster.on_worker import Machine
from tensorkiln.tools.model_files import ModelFiles

T = TypeVar("T")

PATIENCE_SECONDS = 30.0
"""How long to wait for a first worker, or for one to take the place of one that was lost."""
_CONNECT_SECONDS = 10.0
_POLL_SECONDS = 0.25
_PIECE_BYTES = 8_000_000
"""Files travel through the scheduler, which is not meant for messages over 10 MB."""
_MEMORY, _TARGET = "memory", "target:"


class ClusterError(TensorkilnError):
    """The cluster cannot be reached or cannot do the work."""


class WorkerLostError(ClusterError):
    """Another worker may do the work instead."""


class _Worker(NamedTuple):
    address: str
    folder: str
    """A worker that is started again may get its old address, but gets a new folder, with none of its files."""


@dataclass(frozen=True)
class Node:
    """A worker."""

    address: str
    threads: int
    memory: int
    memory_resource: str | None
    """Its name, if the worker declares one."""
    targets: frozenset[str]
    folder: PurePosixPath
    machine: Machine

    def takes(self, target: str) -> bool:
        """A platform stands for each of its tiers too."""
        return not self.targets or not self.targets.isdisjoint([target, target.partition(":")[0]])


class Cluster:
    """Any thread may use it."""

    def __init__(self, address: str, notify: Callable[[str], None]) -> None:
        self._address, self._notify, self._client = address, notify, _connect(address)
        self._folder = f"tensorkiln-{os.urandom(8).hex()}"
        self._nodes: dict[_Worker, Node] = {}
        self._refused: set[_Worker] = set()
        self._shipped: set[tuple[Node, PurePosixPath]] = set()
        self._shipping: defaultdict[tuple[Node, PurePosixPath], threading.Lock] = defaultdict(threading.Lock)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._looked = self._expecting_until = 0.0

    def __enter__(self) -> Self:
        try:
            self._nodes = {worker: self._meet(worker, info) for worker, info in self._workers().items()}
        except BaseException:
            self._client.close()
            raise
        if not self._nodes:
            self._expect(f"{self._address} has no workers")
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()
        self._client.close()

    def abandon(self) -> None:
        """Make every call fail, and remove the files from the workers, which tells the jobs there to stop."""
        self._closing.set()
        for node in list(self._nodes.values()):
            self.tell(node, partial(on_worker.remove, str(node.folder)))

    @property
    def expects_workers(self) -> bool:
        return time.monotonic() < self._expecting_until

    def nodes(self) -> list[Node]:
        with self._lock:
            if time.monotonic() > self._looked + _POLL_SECONDS:
                self._look()
                self._looked = time.monotonic()
            return list(self._nodes.values())

    def call(self, node: Node, function: Callable[[], T], memory: int = 0) -> T:
        """Run it as a task that holds `memory` of the worker's resource. Raises its TensorkilnError."""
        resources = {node.memory_resource: memory} if node.memory_resource and memory else None
        done = threading.Event()
        try:
            future = self._client.submit(function, workers=[node.address], resources=resources, pure=False)
            future.add_done_callback(lambda _: done.set())
            while not self._closing.is_set() and node in self.nodes():
                if done.wait(_POLL_SECONDS):
                    result: T = future.result(PATIENCE_SECONDS)
                    return result
        except TensorkilnError:
            raise
        except Exception as error:  # whatever the task raised, or one of Dask's own, which share no base
            self._looked = 0.0
            if node in self.nodes():
                raise ClusterError(f"on the worker {node.address}: {type(error).__name__}: {error}") from error
        raise WorkerLostError(f"the worker {node.address} was lost")

    def tell(self, node: Node, function: Callable[[], None]) -> None:
        """Run something brief at once, however busy the worker is. It may have gone."""
        with suppress(Exception):
            self._client.run(function, workers=[node.address], callback_timeout=_CONNECT_SECONDS)

    def send(self, node: Node, files: ModelFiles) -> str:
        """The model's path on the worker. It is sent there once."""
        folder = node.folder / key_of(ascii(files))[:16]
        with self._shipping[node, folder]:
            if (node, folder) not in self._shipped:
                for name, path in files.paths.items():
                    self._send_file(node, path, str(folder / name))
                self._shipped.add((node, folder))
        return str(folder / files.model.name)

    def fetch(self, node: Node, folder: str, destination: Path) -> None:
        """Move a folder from the worker to this machine."""
        for name in self.call(node, partial(on_worker.list_files, folder)):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            with (destination / name).open("wb") as file:
                read = partial(on_worker.read_piece, f"{folder}/{name}")
                while file.write(self.call(node, partial(read, file.tell(), _PIECE_BYTES))) == _PIECE_BYTES:
                    pass
        self.call(node, partial(on_worker.remove, folder))

    def _send_file(self, node: Node, path: Path, destination: str) -> None:
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size or 1, _PIECE_BYTES):
                self.call(node, partial(on_worker.write_piece, destination, offset, file.read(_PIECE_BYTES)))

    def _workers(self) -> dict[_Worker, Any]:
        try:
            identity = self._client.sync(self._client.scheduler.identity, callback_timeout=PATIENCE_SECONDS)
        except Exception as error:
            raise ClusterError(f"lost the connection to the Dask scheduler at {self._address}") from error
        return {_Worker(at, info["local_directory"]): info for at, info in sorted(identity["workers"].items())}

    def _look(self) -> None:
        workers = self._workers()
        for worker in self._nodes.keys() - workers.keys():
            del self._nodes[worker]
            self._expect(f"the worker {worker.address} was lost")
        for worker, info in workers.items():
            if worker not in self._nodes and worker not in self._refused:
                try:
                    self._nodes[worker] = self._meet(worker, info)
                except ClusterError as error:
                    self._refused.add(worker)
                    self._notify(f"left out: {error}")

    def _expect(self, event: str) -> None:
        self._expecting_until = time.monotonic() + PATIENCE_SECONDS
        self._notify(event if self._nodes else f"{event}; waiting up to {PATIENCE_SECONDS:.0f} s for a worker to join")

    def _meet(self, worker: _Worker, info: Mapping[str, Any]) -> Node:
        address = worker.address
        theirs, ours = self._ask(address, on_worker.identify), compiler_identity()
        if theirs != ours:
            raise ClusterError(
                f"the worker {address} has tensorkiln {theirs} and this is {ours}; install the same one, and restart it"
            )
        machine, resources = self._ask(address, on_worker.describe), info["resources"]
        declared = next((name for name in resources if name.lower() == _MEMORY), None)
        memory = resources[declared] if declared else min(info["memory_limit"] or float("inf"), machine.free_memory)
        targets = frozenset(name[len(_TARGET) :] for name in resources if name.lower().startswith(_TARGET))
        folder = PurePosixPath(worker.folder, self._folder)
        return Node(address, info["nthreads"], int(memory), declared, targets, folder, machine)

    def _ask(self, address: str, question: Callable[[], T]) -> T:
        try:
            answer: T = self._client.run(question, workers=[address], callback_timeout=PATIENCE_SECONDS)[address]
        except Exception as error:
            raise ClusterError(
                f"the worker {address} cannot run tensorkiln {compiler_identity()}: {type(error).__name__}: {error}"
            ) from error
        return answer


def _connect(address: str) -> Any:
    try:
        import distributed
        from distributed.comm.addressing import resolve_address
    except ImportError:
        raise ClusterError("--scheduler needs Dask: pip install 'tensorkiln[cluster]'") from None
    # What matters of its log becomes an error or a notice here, and the rest would be tracebacks.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    try:
        resolve_address(address)  # A client that is given a malformed one hangs as it is deleted.
        with warnings.catch_warnings(action="ignore"):
            connect: Callable[..., Any] = distributed.Client
            return connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from error
