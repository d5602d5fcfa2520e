"""The module's functions, and the one provider."""

import random
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorkiln

VERSION = "1.32.0"
"""The release of ONNX Runtime whose API this follows. Libraries compare it with the least that they need."""
CPU = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, object]]]

_seeds: list[int] = []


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
    _seeds[:] = [seed]


def new_generator() -> random.Random:
    return random.Random(*_seeds)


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


def check_providers(providers: Providers | None, options: Sequence[Mapping[str, object]] | None) -> None:
    """As ONNX Runtime does with a provider that it lacks, this warns and goes on with the CPU."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, such as [{CPU!r}], not {providers!r}")
    if options is not None and len(options) != len(providers):
        raise ValueError(f"there are {len(providers)} providers and {len(options)} provider_options")
    names = [each if isinstance(each, str) else each[0] for each in providers]
    if others := [name for name in names if name != CPU]:
        warnings.warn(f"tensorkiln.ort has no {' or '.join(others)}, so the model runs on the CPU", stacklevel=3)
