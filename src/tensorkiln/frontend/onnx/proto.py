"""ONNX's message classes, without the rest of the `onnx` package.

Importing the package loads its checker and `ml_dtypes`, which can take as long as a whole cached compile.
"""

import importlib.util
import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["pb"]

_MESSAGES = "onnx.onnx_ml_pb2"


def _load_messages() -> ModuleType:
    """Run the generated module by itself.

    It stays out of `sys.modules`, so a later `import onnx` runs it again. Protobuf lets a file be registered twice.
    """
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    spec = package and PathFinder.find_spec(_MESSAGES, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return importlib.import_module(_MESSAGES)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _load_messages()
