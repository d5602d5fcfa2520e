"""A neural-network compiler: ONNX in, a small native library out.

The names in `__all__` are the public Python API. Every module below this one is internal.
"""

from typing import TYPE_CHECKING

from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import (
    BundleError,
    InputError,
    ModelError,
    RunError,
    TensorkilnError,
    ToolchainError,
    UnsupportedError,
)
from tensorkiln.runtime.batcher import Batcher
from tensorkiln.runtime.model import Model, load

__version__ = "0.1.0"

__all__ = [
    "Batcher",
    "BundleError",
    "Dim",
    "InputError",
    "Model",
    "ModelError",
    "RunError",
    "TensorkilnError",
    "ToolchainError",
    "UnsupportedError",
    "__version__",
    "compile",
    "load",
]

if TYPE_CHECKING:
    from tensorkiln.compiler.compile import compile
else:

    def __getattr__(name: str) -> object:
        # The compiler is imported on first use, so that loading a bundle needs only NumPy.
        if name == "compile":
            from tensorkiln.compiler.compile import compile

            return compile
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
