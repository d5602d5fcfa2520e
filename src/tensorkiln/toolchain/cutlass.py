"""CUTLASS's headers, and those of CUDA that they include. All come from NVIDIA's wheels."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorkiln.core.errors import ToolchainError

_WHEELS = {
    "nvidia-cutlass": "cutlass_library/source/include",
    "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/include",
    "nvidia-cuda-cccl-cu12": "nvidia/cuda_cccl/include",
    "nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc/include",
}
_LANGUAGE = ("-std=c++17", "-default-device", "-DNDEBUG")


class Headers(NamedTuple):
    flags: tuple[str, ...]
    """For NVRTC."""
    identity: tuple[str, ...]
    """What a cache's key needs of them, which is the same wherever they are installed."""


def is_included_by(source: str) -> bool:
    return "#include <cutlass/" in source


def licence() -> bytes:
    from importlib import metadata

    return next(file for file in metadata.files("nvidia-cutlass") or () if file.name == "LICENSE.txt").read_binary()


@cache
def headers() -> Headers:
    from importlib import metadata  # It takes 20 ms, which a compile without CUTLASS is spared.

    flags, identity = [*_LANGUAGE], [*_LANGUAGE]
    for name, folder in _WHEELS.items():
        wheel = next(iter(metadata.distributions(name=name)), None)
        if wheel is None or not (path := Path(str(wheel.locate_file(folder)))).is_dir():
            raise ToolchainError(f"offload to cutlass needs the headers of {name}: pip install 'tensorkiln[cutlass]'")
        flags.append(f"-I{path}")
        identity.append(f"{name} {wheel.version}")
    return Headers(tuple(flags), tuple(identity))
