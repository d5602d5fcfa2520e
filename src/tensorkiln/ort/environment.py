"""The module's functions, and the one provider."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import tensorkiln

VERSION = "1.32.0"
"""The release of ONNX Runtime whose API this follows. Libraries compare it with the least that they need."""
CPU = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, object]]]


@dataclass
class Defaults:
    """For the sessions that this process makes from now on."""

    seed: int | None = None
    shared_threads: int = 0
    """For one whose `use_per_session_threads` is off."""
    compile_options: Mapping[str, object] = field(
        default_factory=lambda: {"strict_math": False, "precision": "float32"}
    )
    """For one that has no such config entry."""


defaults = Defaults()


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"tensorkiln {tensorkiln.__version__}"


def set_seed(seed: int) -> None:
    """Sessions that are made from now on draw the same random numbers in every process."""
    defaults.seed = seed


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Each session that asks for the global pool gets this many threads of its own."""
    defaults.shared_threads = intra_op_num_threads


def set_default_logger_severity(severity: int) -> None:
    """Nothing is logged."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Nothing is logged."""


def disable_telemetry_events() -> None:
    """There is no telemetry."""


def enable_telemetry_events() -> None:
    """There is no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """A compiled model needs none of those libraries."""


def check_providers(providers: Providers | None) -> None:
    """As ONNX Runtime does with a provider that it lacks, or a malformed list, this warns and goes on with the CPU."""
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = [str(each[0] if isinstance(each, tuple | list) else each) for each in listed]
    if others := [name for name in names if name != CPU]:
        warnings.warn(f"tensorkiln.ort has no {' or '.join(others)}, so the model runs on the CPU", stacklevel=3)
