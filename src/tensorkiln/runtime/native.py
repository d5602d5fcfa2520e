"""The C API of a bundle, through ctypes. See c/api.h."""

import ctypes
from collections.abc import Generator, Sequence
from ctypes import POINTER, addressof, byref, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import BundleError, RunError
from tensorkiln.runtime import tensorrt
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.context import NEEDS_CAPACITY, Context
from tensorkiln.runtime.description import Description, LibraryMemory, mismatch
from tensorkiln.runtime.manifest import TENSORRT, Manifest, Shape
from tensorkiln.runtime.memory import allocate_pages, with_room_to_grow
from tensorkiln.runtime.program_cache import program_folder
from tensorkiln.support.machine import this_platform
from tensorkiln.support.system import system

_UNSUPPORTED_CPU, _NO_DRIVER, _NO_DEVICE = 6, 11, 12
_MESSAGE_BYTES = 4096
_ELSEWHERE = "to run it in an emulator or on a device, use `tensorkiln run --via`"
_ShouldStop = ctypes.CFUNCTYPE(c_int32, c_void_p)


class NotRunnableError(BundleError):
    """Nothing is wrong with the bundle, but it is not for this process."""


def _check_runnable(manifest: Manifest) -> None:
    if manifest.emit != "shared":
        raise NotRunnableError(f"{manifest.name} was compiled with emit={manifest.emit}, to be built into a C program")
    if manifest.platform != this_platform():
        raise NotRunnableError(
            f"{manifest.name} is for {manifest.platform}, and this is {this_platform()}; {_ELSEWHERE}"
        )


class _OpenOptions(ctypes.Structure):
    _fields_ = (
        *(("pool", c_void_p), ("derived", c_void_p), ("derived_size", c_size_t)),
        *(("message", c_void_p), ("message_size", c_size_t), ("device", c_int32), ("device_context", c_void_p)),
    )


class _OwnMemory(LibraryMemory):
    pointer = np.dtype(np.uintp)

    def read(self, address: int, dtype: np.dtype[Any], count: int) -> Array:
        return np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype)

    def read_text(self, address: int) -> str:
        return ctypes.string_at(address).decode(errors="replace")


class _Api:
    def __init__(self, library: ctypes.CDLL, manifest: Manifest) -> None:
        def function(name: str, result: Any, *arguments: Any) -> Any:
            symbol = f"{manifest.name}_{name}"
            try:
                return ctypes.CFUNCTYPE(result, *arguments)((symbol, library))
            except AttributeError as error:
                raise mismatch(manifest, f"the library has no function {symbol}") from error

        status, pointer = c_int32, c_void_p
        # This comes first, since the manifest decides which other functions there are.
        Description(_OwnMemory(), function("describe", pointer)()).check(manifest)
        self.status_message = function("status_message", c_char_p, status)
        self.pool_create = function("pool_create", status, c_int32, pointer)
        self.pool_destroy = function("pool_destroy", None, pointer)
        self.model_open_memory = function("model_open_memory", status, pointer, c_size_t, pointer, pointer)
        self.model_close = function("model_close", None, pointer)
        self.model_size = function("model_size", c_size_t, pointer)
        self.model_open_in = function("model_open_in", status, pointer, c_size_t, pointer, c_size_t, pointer, pointer)
        self.context_size = function("context_size", c_size_t, pointer, pointer)
        self.context_create_in = function("context_create_in", status, pointer, c_size_t, pointer, pointer, pointer)
        self.context_destroy = function("context_destroy", None, pointer)
        self.context_prepare = function("context_prepare", status, pointer, pointer, pointer)
        self.context_output_shape = function("context_output_shape", POINTER(c_int64), pointer, c_int32)
        self.context_run = function("context_run", status, pointer, pointer, pointer, pointer, c_size_t)
        self.context_needed_dimensions = function("context_needed_dimensions", POINTER(c_int64), pointer)
        self.context_state_length = function("context_state_length", c_int64, pointer, c_int32)
        self.context_poll = function("context_poll", None, pointer, _ShouldStop, pointer)
        self.context_message = function("context_message", c_char_p, pointer)
        if manifest.device:
            self.model_device_name = function("model_device_name", c_char_p, pointer)
            self.context_enqueue = function("context_enqueue", status, pointer, pointer, pointer, pointer)
            self.context_finish = function("context_finish", status, pointer)
        if manifest.providers:
            self.set_provider = function("set_provider", status, pointer)
        if manifest.device and manifest.caches:  # Older libraries have no caches on a GPU, and lack this.
            self.context_trust_states = function("context_trust_states", None, pointer, c_int32)


def _address(array: Array) -> int:
    try:
        return addressof(c_char.from_buffer(array.data))  # 0.3 us, against 1.5 us for the general way
    except (TypeError, ValueError):  # read-only, empty, or of a type from ml_dtypes
        return array.ctypes.data


def _watch_for_signals(raised: list[BaseException]) -> Generator[int, object, None]:
    """Says whether a signal handler, such as that of Ctrl-C, has raised an exception.

    Handlers run as soon as any Python code does. A function would be outside its `try` then, and a generator is not.
    """
    while True:
        try:
            while True:
                yield len(raised)
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)


class NativeContext(Context):
    def __init__(self, api: _Api, handle: c_void_p, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._api, self.handle = api, handle
        self._inputs = (c_void_p * len(manifest.inputs))()
        self._outputs = (c_void_p * len(manifest.outputs))()
        self._grow_workspace(0)
        self._raised: list[BaseException] = []
        next(watcher := _watch_for_signals(self._raised))
        self._should_stop = _ShouldStop(watcher.send)
        api.context_poll(handle, self._should_stop, None)

    def state_length(self, number: int) -> int:
        return int(self._api.context_state_length(self.handle, number))

    def trust_states(self, is_trusted: bool) -> None:
        self._api.context_trust_states(self.handle, is_trusted)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        self._inputs[:] = [*map(_address, inputs)]
        self._outputs[:] = [*map(_address, outputs)]
        return self.run_at(self._inputs, self._outputs)

    def run_at(self, inputs: "ctypes.Array[c_void_p]", outputs: "ctypes.Array[c_void_p]") -> bool:
        """`run`, for a caller that keeps the addresses from call to call."""
        status = self._api.context_run(self.handle, inputs, outputs, *self._workspace_arguments)
        if self._raised:
            raise self._raised.pop()
        if status and status != NEEDS_CAPACITY:
            raise self._failure()
        return not status

    def run_on_device(self, inputs: Sequence[int], outputs: Sequence[int], stream: int) -> None:
        """On a GPU, with its addresses. The run follows the work in `stream`, and has finished when this returns."""
        self._inputs[:], self._outputs[:] = [*inputs], [*outputs]
        api = self._api
        if api.context_enqueue(self.handle, self._inputs, self._outputs, stream) or api.context_finish(self.handle):
            raise self._failure()

    def _prepare(self, dimensions: list[int]) -> int:
        size = c_size_t()
        status: int = self._api.context_prepare(self.handle, (c_int64 * len(dimensions))(*dimensions), byref(size))
        if not status and size.value > self._workspace.size:
            self._grow_workspace(with_room_to_grow(size.value, self._workspace.size))
        return status

    def _sizes(self, function: str, count: int, *arguments: int) -> Shape:
        return tuple(getattr(self._api, function)(self.handle, *arguments)[:count])

    def _grow_workspace(self, size: int) -> None:
        workspace = allocate_pages(size)
        self._workspace, self._workspace_arguments = workspace, (c_void_p(workspace.ctypes.data), c_size_t(size))

    def _message(self) -> str:
        return str(self._api.context_message(self.handle), errors="replace")


class OpenModel:
    """A loaded library with its model, its pool, and every context made from them."""

    def __init__(self, bundle: Bundle, threads: int) -> None:
        _check_runnable(bundle.manifest)
        self._bundle = bundle  # the C model reads its weights in place
        try:
            self._library = system.load_library(bundle.library)
        except OSError as error:
            raise BundleError(f"cannot load {bundle.manifest.files['library']}: {error}") from error
        try:
            self._api = _Api(self._library, bundle.manifest)
        except BundleError:
            system.unload_library(self._library)
            raise
        self._pool, self._model = c_void_p(), c_void_p()
        self._contexts: list[c_void_p] = []
        self._blocks: list[Array] = []
        """What the contexts live in, since a freestanding library cannot allocate it."""
        try:
            self._open(1 if bundle.manifest.device and not bundle.manifest.providers else threads)
        except BaseException:
            self.close()
            raise

    def _open(self, threads: int) -> None:
        manifest, weights = self._bundle.manifest, self._bundle.weights
        if status := self._api.pool_create(threads, byref(self._pool)):
            raise RunError(f"cannot start {threads} threads: {self._explain(status)}")
        # A library from before the cache of programs lacks the function.
        if manifest.device == "opencl" and (keep := getattr(self._library, f"{manifest.name}_set_cache_folder", None)):
            self._program_folder = program_folder()  # The library keeps the pointer.
            keep(self._program_folder)
        if TENSORRT in manifest.providers:
            self._api.set_provider(byref(tensorrt.provider()))
        image, model = (weights.ctypes.data if weights.size else None, weights.size), byref(self._model)
        detail = ctypes.create_string_buffer(_MESSAGE_BYTES)
        if manifest.freestanding:
            status = self._api.model_open_in(*self._block(self._api.model_size(self._pool)), *image, self._pool, model)
        else:  # The library's own pages need no clearing, which saves a pass over the derived block.
            options = _OpenOptions(pool=self._pool, message=addressof(detail), message_size=len(detail))
            status = self._api.model_open_memory(*image, byref(options), model)
        if status:
            reason = detail.value.decode(errors="replace").strip() or self._explain(status)
            message = f"cannot open the model {manifest.name}: {reason}"
            if status == _UNSUPPORTED_CPU:
                raise NotRunnableError(f"{message} ({manifest.instruction_set}); {_ELSEWHERE}")
            raise (NotRunnableError if status in (_NO_DRIVER, _NO_DEVICE) else BundleError)(message)

    @property
    def device_name(self) -> str:
        """Of a model on a GPU."""
        return str(self._api.model_device_name(self._model), errors="replace")

    def new_context(self) -> NativeContext:
        handle, block = c_void_p(), self._block(self._api.context_size(self._model, self._pool))
        if status := self._api.context_create_in(*block, self._model, self._pool, byref(handle)):
            raise RunError(self._explain(status))
        self._contexts.append(handle)
        return NativeContext(self._api, handle, self._bundle.manifest)

    def record(self, context: NativeContext, timeline: Array) -> None:
        """In a timed build, make the context's runs fill an int64 array. See `tk_timer` in c/job.h."""
        record = self._library[f"{self._bundle.manifest.name}_context_record"]
        record(context.handle, c_void_p(timeline.ctypes.data))

    def sizes(self, context: NativeContext, count: int) -> list[int]:
        """In a timed build, the dimensions and then the sizes that the last run measured."""
        read = ctypes.CFUNCTYPE(POINTER(c_int64), c_void_p)(
            (f"{self._bundle.manifest.name}_context_sizes", self._library)
        )
        return list(read(context.handle)[:count])

    def close(self) -> None:
        """Call it once, when no context is running."""
        for context in self._contexts:
            self._api.context_destroy(context)
        self._api.model_close(self._model)
        self._api.pool_destroy(self._pool)
        system.unload_library(self._library)
        self._blocks.clear()

    def _block(self, size: int) -> tuple[int, int]:
        try:
            self._blocks.append(block := allocate_pages(size))
        except MemoryError as error:
            raise RunError(f"not enough memory for {self._bundle.manifest.name}: {error}") from error
        return block.ctypes.data, size

    def _explain(self, status: int) -> str:
        return str(self._api.status_message(status), "ascii")
