"""The options of sessions and runs. Most steer parts of ONNX Runtime that a compiled model does not have."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.core.dtypes import Array
from tensorkiln.ort import errors
from tensorkiln.ort.environment import defaults

_OWN = "tensorkiln."
_SWITCH = {"0": False, "1": True}
_PRECISIONS = ("float32", "half", "int8")
_OWN_ENTRIES: dict[str, Mapping[str, object]] = {
    "strict_math": _SWITCH,
    "precision": dict(zip(_PRECISIONS, _PRECISIONS, strict=True)),
}
"""The options of `compile` that a session takes, with their values by the text of a config entry."""
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_AFFINITIES = "session.intra_op_thread_affinities"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(frozen=True)
class Settings:
    """What a session's options mean for its compiled models."""

    threads: int | None
    compile_options: Mapping[str, Any]
    sizes_by_name: Mapping[str, int]
    sizes_by_denotation: Mapping[str, int]
    initializers: Mapping[str, Array]
    data_folder: str | None


@dataclass(slots=True, kw_only=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key.startswith(_OWN) and value not in _OWN_ENTRIES.get(key.removeprefix(_OWN), ()):
            known = "; ".join(f"{_OWN}{name}: {', '.join(texts)}" for name, texts in _OWN_ENTRIES.items())
            raise errors.InvalidArgument(f"cannot set {key} to {value!r}. The entries and their values are {known}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: ArrayLike) -> None:
        """It takes the place of the model's own, and is compiled in."""
        self._initializers[name] = np.array(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[ArrayLike]) -> None:
        self._initializers.update(zip(names, map(np.array, values), strict=True))

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented(
            f"{path} has operators for ONNX Runtime, which tensorkiln cannot call; "
            "write them with tensorkiln.lang, and pass them to tensorkiln.compile"
        )

    def _settings(self) -> Settings:
        if self.enable_profiling:
            warnings.warn("tensorkiln.ort writes no profile; use `tensorkiln profile MODEL`", stacklevel=3)
        if self.optimized_model_filepath:
            warnings.warn(f"tensorkiln.ort writes no optimised model to {self.optimized_model_filepath}", stacklevel=3)
        if _AFFINITIES in self._entries:
            warnings.warn(f"tensorkiln.ort pins no threads, so {_AFFINITIES} has no effect", stacklevel=3)
        threads = self.intra_op_num_threads if self.use_per_session_threads else defaults.shared_threads
        given = {name: self._entries.get(_OWN + name, "") for name in _OWN_ENTRIES}
        return Settings(
            threads if threads > 0 else None,
            {name: _OWN_ENTRIES[name].get(text, defaults.compile_options[name]) for name, text in given.items()},
            dict(self._sizes_by_name),
            dict(self._sizes_by_denotation),
            dict(self._initializers),
            self._entries.get(_DATA_FOLDER),
        )


@dataclass(slots=True, kw_only=True, eq=False)
class RunOptions:
    terminate: bool = False
    """A run looks at it when it starts."""
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def set_process_defaults(strict_math: bool, precision: str) -> None:
    if precision not in _PRECISIONS:
        raise errors.InvalidArgument(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    defaults.compile_options = {"strict_math": bool(strict_math), "precision": precision}


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]
