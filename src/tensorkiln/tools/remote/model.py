"""A bundle that is open on a remote machine. It goes through the same C API as one that is here."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import BundleError, RunError
from tensorkiln.core.target import find_target
from tensorkiln.runtime import arguments
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.context import NEEDS_CAPACITY, Context
from tensorkiln.runtime.description import Description
from tensorkiln.runtime.manifest import Manifest, Shape
from tensorkiln.runtime.runner import Runner
from tensorkiln.tools.remote.machine import Called, RemoteLibrary, RemoteMachine

_INT64 = np.dtype(np.int64)


class RemoteModel(AbstractContextManager["RemoteModel"]):
    """Its times are those of the library's functions, by the remote clock, and leave out all transfers."""

    def __init__(self, machine: RemoteMachine, bundle: Bundle, threads: int | None = None) -> None:
        self._machine, self._manifest, facts = machine, bundle.manifest, machine.facts()
        if self._manifest.emit != "shared":
            raise BundleError(
                f"--via runs a shared library, and this bundle was compiled with --emit {self._manifest.emit}"
            )
        self.tier = facts.best_of([find_target(f"{machine.platform}:{tier}") for tier in self._manifest.tiers]).tier
        has_threads = not (self._manifest.freestanding or machine.platform == "wasm32")
        self.threads = threads or facts.cpus if has_threads else 1
        self.library = library = RemoteLibrary(machine, bundle.library, self._manifest.name)
        Description(library, library.call("describe").result).check(self._manifest)
        self.load_seconds = 0.0
        self._pool = self._make("pool_create", self.threads) if has_threads else 0
        weights = library.store("weights", bundle.weights) if bundle.weights.size else 0
        block = library.block("model", library.call("model_size", self._pool).result)
        model = self._make("model_open_in", *block, weights, bundle.weights.size, self._pool)
        block = library.block("context", library.call("context_size", model, self._pool).result)
        self.context = RemoteContext(
            library, self._make("context_create_in", *block, model, self._pool), self._manifest
        )

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        manifest = self._manifest
        outputs = Runner(manifest).run(self.context, arguments.as_inputs(manifest.inputs, feed))
        return {tensor.name: array for tensor, array in zip(manifest.outputs, outputs, strict=True)}

    def __exit__(self, *exception: object) -> None:
        if self._machine.link.is_open:
            self.library.call("pool_destroy", self._pool)
            self.library.close()

    def _make(self, function: str, *values: int) -> int:
        library = self.library
        result = library.block("result", 8).address
        called = library.call(function, *values, result)
        if called.status:
            reason = library.read_text(library.call("status_message", called.status).result)
            raise RunError(f"cannot open the model {self._manifest.name} on the device: {reason}")
        self.load_seconds += float(called.seconds[0])
        return int(library.read(result, library.pointer, 1)[0])


class RemoteContext(Context):
    """The last run's inputs stay on the remote machine, so that it can be repeated."""

    def __init__(self, library: RemoteLibrary, handle: int, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._library, self.handle = library, handle
        self.last_run_seconds = 0.0
        self._workspace_size = 0

    def trust_states(self, is_trusted: bool) -> None:
        """They are sent with every run."""

    def state_length(self, number: int) -> int:
        return self._library.call("context_state_length", self.handle, number).result

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        library = self._library
        sources = [library.store(f"input {n}", array) for n, array in enumerate(inputs)]
        shared = {id(array): address for array, address in zip(inputs, sources, strict=True)}  # a state pair's buffer
        self._outputs = [
            shared.get(id(a)) or library.block(f"output {n}", a.nbytes).address for n, a in enumerate(outputs)
        ]
        lists = {"inputs": sources, "outputs": self._outputs}
        self._arguments = (
            *(library.store(purpose, np.array(addresses, library.pointer)) for purpose, addresses in lists.items()),
            *library.block("workspace", self._workspace_size),
        )
        called = self.run_again()
        if called.status == NEEDS_CAPACITY:
            return False
        self.last_run_seconds = float(called.seconds[0])
        for array, result in zip(outputs, self.read_outputs(), strict=True):
            array.reshape(-1)[: result.size] = result.reshape(-1)
        return True

    def run_again(self, seconds: float = 0.0) -> Called:
        """Once, and then until `seconds` have passed."""
        called = self._library.call("context_run", self.handle, *self._arguments, seconds=seconds)
        if called.status not in (0, NEEDS_CAPACITY):
            raise self._failure()
        return called

    def read_outputs(self) -> list[Array]:
        outputs = zip(self._outputs, self.manifest.outputs, self.read_output_shapes(), strict=True)
        return [self._library.read(at, tensor.dtype, math.prod(shape)).reshape(shape) for at, tensor, shape in outputs]

    def _prepare(self, dimensions: list[int]) -> int:
        library = self._library
        sizes, result = library.store("dimensions", np.array(dimensions, _INT64)), library.block("result", 8).address
        if not (status := library.call("context_prepare", self.handle, sizes, result).status):
            self._workspace_size = int(library.read(result, library.pointer, 1)[0])
        return status

    def _sizes(self, function: str, count: int, *arguments: int) -> Shape:
        if not count:
            return ()
        address = self._library.call(function, self.handle, *arguments).result
        return tuple(self._library.read(address, _INT64, count).tolist())

    def _message(self) -> str:
        return self._library.read_text(self._library.call("context_message", self.handle).result)
