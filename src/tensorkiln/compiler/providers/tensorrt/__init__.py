"""TensorRT for RTX as a provider. It gets the source's own ONNX nodes, since it fuses best what it knows by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorkiln.compiler.providers.provider import Provider
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.onnx.frontend import OnnxFrontend
from tensorkiln.runtime.manifest import TENSORRT
from tensorkiln.runtime.sources import c_source

if TYPE_CHECKING:
    from tensorkiln.frontend.protocol import Frontend
    from tensorkiln.graph.graph import Graph
    from tensorkiln.graph.rewrite import NearMiss


class TensorRt(Provider):
    name = TENSORRT

    def take_subgraphs(self, frontend: Frontend, load: Callable[[Frontend], Graph]) -> tuple[Frontend, list[NearMiss]]:
        from tensorkiln.compiler.providers.tensorrt.dividing import divide

        if not isinstance(frontend, OnnxFrontend):
            raise UnsupportedError(
                f"TensorRT takes only ONNX, and this model's format is {frontend.format}; "
                f"convert it with {frontend.onnx_converter}"
            )
        if self.options.weights:
            raise UnsupportedError("TensorRT keeps weights in its own forms, so leave out weights; see precision")
        return divide(frontend, load, self.options)

    def bundle_files(self, name: str) -> dict[str, bytes]:
        files = ("tensorrt.cpp", "tensorrt.cmake")
        return {f"{name}_{file}": c_source(file, name).encode() for file in files}
