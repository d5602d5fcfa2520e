"""A compiled model, ready to run. This needs NumPy and nothing else."""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, Self

from numpy.typing import ArrayLike

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.runtime import arguments, cuda_arrays
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.manifest import Shape, Tensor
from tensorkiln.runtime.native import NativeContext, NotRunnableError, OpenModel
from tensorkiln.runtime.runner import Runner
from tensorkiln.support.cpus import usable_cpus

MOST_THREADS = 4096
_MOST_THREADS_A_CPU = 4
"""More would only take turns, at a cost that grows with their number."""
_LIKE_ONNX_RUNTIME = "For ONNX Runtime's calls, use tensorkiln.ort.InferenceSession"
_INSTEAD = {"get_inputs": "inputs", "get_outputs": "outputs", "io_binding": "run(inputs, out=...)"}


class _CallError(InputError, TypeError):
    """Python itself gives a TypeError for such a call."""


class Model:
    """A compiled model, from `compile` or `load`. Any number of threads may run it at once."""

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        if threads is not None and not (isinstance(threads, Integral) and 1 <= int(threads) <= MOST_THREADS):
            raise InputError(f"threads must be None or an int from 1 to {MOST_THREADS}, got {threads!r}")
        self.name: str = bundle.manifest.name
        self.inputs: tuple[Tensor, ...] = bundle.manifest.inputs
        self.outputs: tuple[Tensor, ...] = bundle.manifest.outputs
        self.threads: int = usable_cpus() if threads is None else int(threads)
        self._given_threads = threads
        self._inputs_by_name = {tensor.name: tensor for tensor in self.inputs}
        self._output_names = [tensor.name for tensor in self.outputs]
        self._open: _Resources | _Elsewhere | None = self._acquire(bundle)
        # One entry for each call in progress. Lists change atomically, so there is no lock to be held across a fork.
        self._calls: list[None] = []
        self._release = weakref.finalize(self, self._open.close)
        self._release.atexit = False  # a daemon thread may still be running

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        *_mistaken: NoReturn,
        out: Mapping[str, Array] | None = None,
        **_unknown: NoReturn,
    ) -> dict[str, Array]:
        """The outputs by name. Those named in `out` are written into the given arrays; the others are new.

        A model for CUDA also takes arrays that are on the GPU, if all the inputs and all the outputs are.
        """
        if _mistaken or _unknown:
            fault = f"has no argument {min(_unknown)!r}" if _unknown else "takes one dict"
            raise self._miscalled(f"run {fault}, and gives a dict of all the outputs", _LIKE_ONNX_RUNTIME)
        outputs = self._call(arguments.in_order(self._inputs_by_name, inputs), out)
        return dict(zip(self._output_names, outputs))  # noqa: B905 (the keyword would cost 0.3 us)

    def __call__(self, *inputs: ArrayLike, **_mistaken: NoReturn) -> Array | tuple[Array, ...]:
        """Run on inputs given in order. Returns the only output, or a tuple of them."""
        if _mistaken or (inputs and isinstance(inputs[0], dict)):
            raise self._miscalled("a model is called with arrays in order, and not by name")
        if len(inputs) != len(self.inputs):
            raise InputError(f"got {len(inputs)} inputs; the model takes {arguments.list_tensors(self.inputs)}")
        outputs = self._call(inputs, None)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a bundle, atomically, to a new or empty folder or over an earlier bundle."""
        self._resources().bundle.save(path)

    def close(self) -> None:
        """Join the threads and unload the library. If calls are in progress, the last one to finish does that."""
        self._open = None
        if not self._calls:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A model never changes, so it is its own copy. A second handle could outlive what the first one closes."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """With no count of threads given, the process that unpickles it counts its own CPUs."""
        return type(self), (self._resources().bundle, self._given_threads)

    if not TYPE_CHECKING:  # It would make every attribute seem to exist.

        def __getattr__(self, name: str) -> NoReturn:
            hint = f"; use .{_INSTEAD[name]}. {_LIKE_ONNX_RUNTIME}" if name in _INSTEAD else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"<Model {self.name} ({arguments.list_tensors(self.inputs)}) -> {arguments.list_tensors(self.outputs)}>"

    def _miscalled(self, rule: str, *more: str) -> InputError:
        right_call = f"model.run({arguments.example_feed(self._inputs_by_name)})"
        return _CallError(". ".join([f"{rule}; call {right_call}", *more]))

    def _acquire(self, bundle: Bundle) -> "_Resources | _Elsewhere":
        return _Resources(bundle, min(self.threads, _MOST_THREADS_A_CPU * usable_cpus()))

    def _resources(self) -> "_Resources | _Elsewhere":
        resources = self._open
        if resources is None:
            raise RunError(f"the model {self.name} is closed")
        return resources

    def _call(self, values: Sequence[object], out: Mapping[str, Array] | None) -> list[Array]:
        # Announce the call before looking at `_open`. As close does the reverse, one of the two sees the other.
        self._calls.append(None)
        try:
            return self._resources().run(values, out)
        except MemoryError as error:
            raise RunError(f"not enough memory to run {self.name} at these sizes: {error}") from error
        finally:
            self._end_call()

    def _output_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        """Without a run, so a size that depends on the data is only a capacity."""
        self._calls.append(None)
        try:
            return self._resources().output_shapes(input_shapes)
        finally:
            self._end_call()

    def _end_call(self) -> None:
        self._calls.pop()
        if self._open is None:
            self.close()


class JustCompiled(Model):
    """It may be for another machine. Then it can still be saved, and only running it fails."""

    def _acquire(self, bundle: Bundle) -> "_Resources | _Elsewhere":
        try:
            return super()._acquire(bundle)
        except NotRunnableError as error:
            return _Elsewhere(bundle, str(error))


@dataclass(frozen=True)
class _Elsewhere:
    bundle: Bundle
    reason: str

    def run(self, values: Sequence[object], out: Mapping[str, Array] | None) -> list[Array]:
        raise RunError(self.reason)

    def output_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        raise RunError(self.reason)

    def new_context(self) -> NativeContext:
        raise RunError(self.reason)

    def close(self) -> None:
        """Nothing was opened."""


class _Resources:
    """What an open model holds, and reuses from call to call."""

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        self.native = OpenModel(bundle, threads)
        self._runner = Runner(manifest)
        self._device_runner = cuda_arrays.DeviceRunner(manifest)
        self._idle: list[NativeContext] = []
        self._inputs, self._is_for_cuda = manifest.inputs, manifest.device == "cuda"
        self._is_cache = [any(cache.input == n for cache in manifest.caches) for n in range(len(manifest.inputs))]

    def close(self) -> None:
        self.native.close()

    def new_context(self) -> NativeContext:
        return self.native.new_context()

    def output_shapes(self, input_shapes: list[Shape]) -> list[Shape]:
        context = self._take_context()
        try:
            context.prepare(input_shapes, context.remembered_dimensions(input_shapes))
            return context.output_shapes
        finally:
            self._idle.append(context)

    def run(self, values: Sequence[object], out: Mapping[str, Array] | None) -> list[Array]:
        context = self._take_context()
        try:
            if self._is_for_cuda and (call := cuda_arrays.as_call(values, out)):
                return self._device_runner.run(context, call)
            return self._runner.run(context, [*map(arguments.as_input, self._inputs, values, self._is_cache)], out)
        finally:
            self._idle.append(context)

    def _take_context(self) -> NativeContext:
        try:
            return self._idle.pop()
        except IndexError:
            return self.native.new_context()


def load(path: str | os.PathLike[str], *, threads: int | None = None, share_weights: bool = False) -> Model:
    """Open a saved bundle. It holds native code, so load only what you would be willing to run.

    The model has its own copy of the files. With `share_weights` it maps the weights instead, so that processes share
    their memory, and then nothing may write into that file while the model is open.
    """
    return Model(Bundle.read(path, share_weights), threads)
