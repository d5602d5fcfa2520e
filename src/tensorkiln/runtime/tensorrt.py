"""Runs a bundle's TensorRT engines through TensorRT's Python bindings. c/tensorrt.cpp is the same in C++.

An engine's tensors are named by number, as compiler/providers/tensorrt/subgraph.py explains. `prepare` gets the shape
of each, one after another.
"""

from __future__ import annotations

import ctypes
import importlib
import itertools
import re
import textwrap
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from types import ModuleType
from typing import Any

from tensorkiln.core.errors import ToolchainError
from tensorkiln.runtime.manifest import TENSORRT

_BINDINGS = "tensorrt_rtx_bindings"
_PROVIDER_VERSION, _MESSAGE_BYTES = 1, 512
_OK, _DAMAGED_WEIGHTS, _NO_DRIVER, _NO_DEVICE, _DEVICE_FAILED = 0, 4, 11, 12, 13
_INVALIDITIES = {
    "MALFORMED_ENGINE": (_DAMAGED_WEIGHTS, "an engine is damaged"),
    "VERSION_MISMATCH": (_NO_DRIVER, "an engine was built by another release of TensorRT; install that, or recompile"),
    "OLD_CUDA_DRIVER": (_NO_DRIVER, "the CUDA driver is too old for TensorRT"),
    "UNSUPPORTED_CC": (_NO_DEVICE, "an engine was not built for this GPU's architecture"),
    "INSUFFICIENT_GPU_MEMORY": (_NO_DEVICE, "the GPU has too little memory for an engine"),
}
_LONGEST_CAUSE = 300
_CAUSE = re.compile(r"Error Code \d+: [\w ]+ \((.*?)\)$", re.MULTILINE | re.DOTALL)
_PLACE = re.compile(r" ?In \S+ at /\S+|\[\w+\.cpp:\d+: \w+\] ")


def bindings() -> ModuleType:
    try:
        return importlib.import_module(_BINDINGS)
    except ImportError as error:
        cause = "" if error.name == _BINDINGS else f" ({error})"
        raise ToolchainError(f"TensorRT is not installed{cause}: pip install 'tensorkiln[tensorrt]'") from error


def brief(message: str) -> str:
    """One of TensorRT's as a line, without the places in its own source."""
    cause = _CAUSE.search(message)
    return textwrap.shorten(_PLACE.sub("", cause[1] if cause else message), _LONGEST_CAUSE).rstrip(".")


@cache
def log() -> Any:
    """TensorRT allows one logger in a process. This one keeps each thread's first error."""
    logger, threads = bindings().ILogger, threading.local()

    class Log(logger):  # type: ignore[misc, valid-type]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(logger.Severity.ERROR):
                vars(threads).setdefault("error", message)

        def clear(self) -> None:
            vars(threads).clear()

        def first_error(self) -> str:
            return brief(vars(threads).get("error", "it gives no reason"))

    return Log()


class _Failure(Exception):
    def __init__(self, message: str, status: int = _DEVICE_FAILED) -> None:
        super().__init__(message)
        self.status = status


def _check(result: Any, what: str, status: int = _DEVICE_FAILED) -> Any:
    if not result:
        raise _Failure(f"cannot {what}: {log().first_error()}", status)
    return result


class _Engine:
    def __init__(self, code: memoryview) -> None:
        trt = bindings()
        self._runtime = trt.Runtime(log())
        validity, diagnostics = self._runtime.get_engine_validity(code)
        for name, (status, message) in _INVALIDITIES.items() if validity == trt.EngineValidity.INVALID else ():
            if diagnostics & getattr(trt.EngineInvalidityDiagnostics, name).value:
                raise _Failure(message, status)
        self.engine = _check(self._runtime.deserialize_cuda_engine(code), "load an engine", _NO_DEVICE)


class _Instance:
    def __init__(self, engine: Any) -> None:
        trt, self._config = bindings(), _check(engine.create_runtime_config(), "configure an engine")
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._context = _check(engine.create_execution_context(self._config), "make an execution context")
        self._ranks = {name: len(engine.get_tensor_shape(name)) for name in map(str, range(engine.num_io_tensors))}
        self._inputs = [name for name in self._ranks if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._is_empty: list[bool] = []
        self._workspace_size = 0

    def prepare(self, sizes: Any) -> int:
        places = itertools.count()
        shapes = {name: tuple(sizes[next(places)] for _ in range(rank)) for name, rank in self._ranks.items()}
        for name in self._inputs:
            _check(self._context.set_input_shape(name, shapes[name]), "set an input's shape")
        for name, shape in shapes.items():
            if tuple(self._context.get_tensor_shape(name)) != shape:
                raise _Failure("an engine would give a result another shape than the model does")
        self._is_empty = [0 in shape for shape in shapes.values()]
        self._workspace_size = int(self._context.update_device_memory_size_for_shapes())
        return self._workspace_size

    def run(self, buffers: Any, workspace: int, stream: int) -> None:
        # A carrier has no buffer, and even an empty tensor must have an address.
        for number, is_empty in enumerate(self._is_empty):
            address = workspace if is_empty else buffers[number]
            _check(self._context.set_tensor_address(str(number), address), "set a tensor's address")
        self._context.set_device_memory(workspace, self._workspace_size)
        _check(self._context.execute_async_v3(stream), "run an engine")


_objects: dict[int, Any] = {}
"""The engines and the instances, by the handles that C has for them."""


def _handle(made: object) -> int:
    _objects[id(made)] = made
    return id(made)


def _open(user: None, code: int, size: int, subgraph: Any) -> None:
    subgraph[0] = _handle(_Engine(memoryview((c_char * size).from_address(code))))


def _create(subgraph: int, instance: Any) -> None:
    instance[0] = _handle(_Instance(_objects[subgraph].engine))


def _prepare(instance: int, sizes: Any, workspace_size: Any) -> None:
    workspace_size[0] = _objects[instance].prepare(sizes)


def _run(instance: int, buffers: Any, workspace: int, stream: int) -> None:
    _objects[instance].run(buffers, workspace, stream)


class _Outcome(ctypes.Structure):
    _fields_ = (("status", c_int32), ("message", c_char * _MESSAGE_BYTES))


def _reporting(function: Callable[..., None], *parameters: Any) -> Any:
    def call(*arguments: Any) -> None:
        status, message, outcome = _OK, "", arguments[-1].contents
        try:
            log().clear()
            function(*arguments[:-1])
        except ToolchainError as error:
            status, message = _NO_DRIVER, str(error)
        except _Failure as error:
            status, message = error.status, str(error)
        except Exception as error:  # No exception can pass through C.
            status, message = _DEVICE_FAILED, repr(error)
        outcome.status, outcome.message = status, message.encode(errors="replace")[: _MESSAGE_BYTES - 1]

    return CFUNCTYPE(None, *parameters, POINTER(_Outcome))(call)


@cache
def provider() -> ctypes.Structure:
    """A `tensorkiln_provider` that lasts as long as the process. TensorRT is imported when it opens an engine."""
    release = CFUNCTYPE(None, c_void_p)(_objects.__delitem__)
    functions = {
        "open": _reporting(_open, c_void_p, c_void_p, c_size_t, POINTER(c_void_p)),
        "close": release,
        "create": _reporting(_create, c_void_p, POINTER(c_void_p)),
        "destroy": release,
        "prepare": _reporting(_prepare, c_void_p, POINTER(c_int64), POINTER(c_size_t)),
        "run": _reporting(_run, c_void_p, POINTER(c_void_p), c_void_p, c_void_p),
    }

    class Provider(ctypes.Structure):
        _fields_ = (
            *(("version", c_int32), ("name", c_char_p), ("user", c_void_p)),
            *((name, type(function)) for name, function in functions.items()),
        )

    return Provider(_PROVIDER_VERSION, TENSORRT.encode(), **functions)
