"""`InferenceSession`."""

from __future__ import annotations

import copy
import os
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.ort import errors
from tensorkiln.ort.binding import IOBinding, OrtValue
from tensorkiln.ort.environment import CPU, Providers, check_providers, defaults
from tensorkiln.ort.interface import SEED, ModelMetadata, NodeArg, Port, shapes_output
from tensorkiln.ort.options import RunOptions, SessionOptions
from tensorkiln.ort.source import Source
from tensorkiln.ort.variants import Variants
from tensorkiln.runtime import arguments
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.model import Model
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.support.threads import Threads

_T = TypeVar("_T")


class InferenceSession:
    """Compiles an ONNX model for this CPU, or finds it in the cache. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be tensorkiln.ort's SessionOptions, not {type(sess_options)}")
        check_providers(providers)
        given = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options = copy.copy(sess_options or SessionOptions())
        settings = self._sess_options._settings()
        self._variants = Variants(Source(given, settings.data_folder), settings)
        self._interface = self._variants.interface
        self._inputs = {port.name: port for port in (*self._interface.inputs, *self._interface.overridable)}
        self._outputs = {port.name: port for port in self._interface.outputs}
        self._random = random.Random(defaults.seed)
        self._background = Threads(usable_cpus())
        """For `run_async`. Each run at once needs a workspace, which the model then keeps."""
        self._recent = self._variants.declared()
        """The variant that a run tries first."""
        # Libraries read these, although they are private in ONNX Runtime too.
        self._model_path = given if isinstance(given, str) else None
        self._model_bytes = given if isinstance(given, bytes) else None
        self._providers, self._provider_options = [CPU], {CPU: dict[str, str]()}
        self._inputs_meta = [*map(NodeArg, self._interface.inputs)]
        self._outputs_meta = [*map(NodeArg, self._interface.outputs)]
        self._model_meta = self._interface.metadata

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*map(NodeArg, self._interface.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, object]] | None = None
    ) -> None:
        check_providers(providers)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty since none is written."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or else all. Each is an array, or a list of arrays or of dicts."""
        return self._run(output_names, input_feed, run_options, None)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], _T, str], object],
        user_data: _T,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs in another thread, which then calls back with the outputs, `user_data`, and any error's message."""
        self._require_all(feed := dict(input_feed))

        def run() -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        self._background.submit(run).add_done_callback(Future.result)  # This logs what the callback raises.

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values, run_options))]

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise ValueError("the binding belongs to another session")
        if not (bound := iobinding._outputs):
            raise errors.FailedRun("no output is bound; call bind_output first")
        numeric = {port.name for port in self._interface.outputs if port.is_numeric_tensor}
        out = {name: array for name, array in bound.items() if name in numeric and isinstance(array, np.ndarray)}
        try:
            bound.update(zip(bound, self._run([*bound], iobinding._inputs, run_options, out or None), strict=True))
        except (errors.InvalidArgument, ValueError) as error:
            raise errors.FailedRun(str(error)) from None

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        out: Mapping[str, Array] | None,
    ) -> list[Any]:
        if names and isinstance(names, str):
            raise TypeError(f"output_names must be a list, such as [{names!r}], or None")
        try:
            ports = [self._outputs[name] for name in names] if names else self._interface.outputs
        except KeyError as name:
            raise errors.InvalidArgument(f"unknown output {name}; the model gives {list(self._outputs)}") from None
        if options and options.terminate:
            raise errors.Fail("the run's options say to terminate")
        try:
            results = self._results(feed, out)
        except errors.Fail:
            raise
        except RunError as error:
            raise errors.FailedRun(str(error)) from None
        return [_as_declared(port, results) for port in ports]

    def _results(self, feed: Mapping[str, Any], out: Mapping[str, Array] | None) -> dict[str, Array]:
        """A variant checks all that ONNX Runtime does and more, so a feed is examined only if one refuses it."""
        if self._recent:
            try:
                return self._run_variant(self._recent, feed, out)
            except InputError:
                pass
        arrays, reasons = self._checked(feed), list[tuple[type[Exception], str]]()
        for variant in self._variants.for_feed(arrays):
            try:
                results = self._run_variant(model := self._variants.model(variant), arrays, out)
            except errors.NotImplemented as error:
                reasons.append((type(error), str(error)))
            except (InputError, errors.InvalidGraph) as error:
                reasons.append((errors.FailedRun, str(error)))
            else:
                self._recent = model
                return results
        kind, message = reasons[0]  # To hold the error itself would make a cycle, which keeps the feed and the model.
        raise kind(message)

    def _run_variant(self, model: Model, feed: Mapping[str, Any], out: Mapping[str, Array] | None) -> dict[str, Array]:
        if model.inputs and model.inputs[-1].name == SEED:
            feed = {**feed, SEED: np.array(self._random.getrandbits(63))}
        return model.run(feed, out=out)

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        self._require_all(feed)
        arrays = {}
        for name, value in feed.items():
            if not (port := self._inputs.get(name)):
                raise errors.InvalidArgument(f"unknown input {name!r}; the model takes {list(self._inputs)}")
            if value is None and port.is_optional:
                continue
            shown = tuple("?" if axis is None else axis for axis in port.axes or ())
            tensor = Tensor(name, port.dtype, shown)
            try:
                array = arrays[name] = arguments.as_input(tensor, value)
            except InputError as error:
                raise errors.InvalidArgument(str(error)) from None
            sizes = zip(shown, array.shape, strict=False)
            if shown and (len(shown) != array.ndim or any(isinstance(n, int) and 0 < n != size for n, size in sizes)):
                raise errors.InvalidArgument(f"input {name!r} must be {tensor}, got the shape {list(array.shape)}")
        return arrays

    def _require_all(self, feed: Mapping[str, Any]) -> None:
        if not isinstance(feed, Mapping):
            raise TypeError(f"the feed must be a dict such as {arguments.example_feed(self._inputs)}")
        if missing := [port.name for port in self._interface.inputs if port.name not in feed and not port.is_optional]:
            raise ValueError(f"the inputs {missing} are missing from the feed, which has {list(feed)}")


def _as_declared(port: Port, results: Mapping[str, Array]) -> Any:
    """A compiled model gives only tensors of numbers."""
    array = results[port.name]
    if port.is_numeric_tensor:
        return array
    if port.labels and port.type.startswith("seq"):
        return [dict(sorted(zip(port.labels, row, strict=True))) for row in array.tolist()]
    if port.labels:
        return np.array(port.labels, object)[array, ...]
    if (shapes := results.get(shapes_output(port.name))) is None:
        return array
    pieces = np.split(array, np.cumsum(shapes[:, -1]))
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes[:, :-1], strict=False)]
