"""Making `import onnxruntime` give this package."""

import importlib.util
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorkiln.ort.environment import VERSION
from tensorkiln.ort.options import set_process_defaults

_THEIRS, _OURS = "onnxruntime", "tensorkiln.ort"
_INNER_MODULES = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")
"""Programs import the errors, and sometimes the classes, from these modules of `onnxruntime.capi`."""


def install(*, strict_math: bool = False, precision: str = "float32") -> None:
    """From now on, `import onnxruntime` in this process gives this module. Call it before importing what uses that.

    The arguments are those of `tensorkiln.compile`, for every session that does not have its own.
    """
    set_process_defaults(strict_math, precision)
    ours, present = sys.modules[_OURS], sys.modules.get(_THEIRS)
    if present is ours:
        return
    if present:
        warnings.warn(
            "onnxruntime was imported before install(), so the modules that imported it keep it", stacklevel=2
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == _THEIRS]:
        del sys.modules[name]
    if spec := importlib.util.find_spec(_THEIRS):
        # Its tools, such as `onnxruntime.quantization`, are plain Python, and work with our sessions.
        ours.__path__ = [*ours.__path__, *(spec.submodule_search_locations or ())]
    sys.modules[_THEIRS] = ours
    register(_THEIRS)
    _claim_the_distribution()


def register(package: str) -> ModuleType:
    """Make the modules of `capi` importable under the package's name. Each of them is the whole of this package."""
    capi = sys.modules.get(f"{_OURS}.capi") or importlib.util.module_from_spec(
        ModuleSpec(f"{_OURS}.capi", None, is_package=True)
    )
    sys.modules[f"{package}.capi"] = capi
    for name in _INNER_MODULES:
        vars(capi)[name] = sys.modules[f"{package}.capi.{name}"] = sys.modules[_OURS]
    return capi


def _claim_the_distribution() -> None:
    """Libraries ask `importlib.metadata` whether it is installed. A real one is found first, and answers for itself."""
    from importlib.metadata import Distribution, DistributionFinder

    class Claimed(Distribution):
        def read_text(self, filename: str) -> str | None:
            return f"Metadata-Version: 2.1\nName: {_THEIRS}\nVersion: {VERSION}\n" if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Path:
            return Path(__file__).parent / str(path)

    class Finder(DistributionFinder):
        def find_spec(self, *arguments: object) -> None:
            """It finds no module."""

        def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
            if context is None or (context.name or _THEIRS).lower() == _THEIRS:
                yield Claimed()

    sys.meta_path.append(Finder())
