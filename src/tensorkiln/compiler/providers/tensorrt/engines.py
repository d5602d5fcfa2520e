"""TensorRT's parser and builder. Neither needs a GPU or a driver."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.compiler.providers.tensorrt.profiles import Range
from tensorkiln.compiler.providers.tensorrt.subgraph import Subgraph
from tensorkiln.core.cache_folder import cache_folder
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.target import Target
from tensorkiln.runtime import tensorrt
from tensorkiln.toolchain.cache import Cache, key_of

_CACHE_BYTES = 2 << 30
"""An engine holds its weights, so engines have a cache apart from the objects, which they would push out."""


class Declines(Exception):
    """TensorRT will not take a subgraph. The message is the reason."""


class Builder:
    def __init__(self, target: Target, strict_math: bool) -> None:
        self._trt, self._log = tensorrt.bindings(), tensorrt.log()
        self._builder, self._strict_math = self._trt.Builder(self._log), strict_math
        # Only the default list of architectures has some for PTX alone. TensorRT then has a default of its own.
        self._architectures = () if target.ptx_only else target.architectures
        known = [int(name[2:]) for name in self._trt.ComputeCapability.__members__ if name.startswith("SM")]
        if lacking := [architecture for architecture in self._architectures if architecture not in known]:
            listed = ", ".join(f"sm_{architecture}" for architecture in sorted(known))
            raise UnsupportedError(f"TensorRT for RTX builds no engines for sm_{lacking[0]}; it has {listed}")

    def check(self, subgraph: Subgraph) -> None:
        self._parse(subgraph, subgraph.to_onnx())

    def build(self, subgraph: Subgraph, profile: Mapping[str, Sequence[Range]]) -> bytes:
        onnx = subgraph.to_onnx()
        settings = self._trt.__version__, self._architectures, self._strict_math, profile
        key = key_of(hashlib.sha256(onnx).hexdigest(), repr(settings))
        cache = Cache(cache_folder() / "engines", _CACHE_BYTES, shards=1)
        return cache.get_or_make(key, self._build, subgraph, onnx, profile)

    def _parse(self, subgraph: Subgraph, onnx: bytes) -> tuple[Any, Any]:
        """The network, and the parser, which owns its weights."""
        network = self._builder.create_network(1 << int(self._trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = self._trt.OnnxParser(network, self._log)
        if not parser.parse(onnx):
            error = parser.get_error(0)
            # For an operator that it lacks altogether, the description is only the assertion that failed.
            detail = "" if error.desc() == "false" else f": {tensorrt.brief(error.desc())}"
            raise Declines(f"TensorRT's parser refuses {error.node_operator() or 'it'}{detail}")
        if any(network.get_input(number).is_shape_tensor for number in range(network.num_inputs)):
            raise Declines("TensorRT wants one of its operands on the CPU")
        for number, type in enumerate(subgraph.outputs.values()):
            shape = tuple(network.get_output(number).shape)
            differs = (
                isinstance(ours, int) and size not in (ours, -1) for size, ours in zip(shape, type.shape, strict=True)
            )
            if len(shape) != len(type.shape) or any(differs):
                raise Declines(f"TensorRT would give the shape {list(shape)} in the place of {type}")
        return network, parser

    def _build(self, subgraph: Subgraph, onnx: bytes, profile: Mapping[str, Sequence[Range]]) -> bytes:
        trt, (network, _parser) = self._trt, self._parse(subgraph, onnx)
        config = self._builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)
        if self._strict_math:
            config.set_flag(trt.BuilderFlag.STRICT_NANS)
        if self._architectures:
            config.num_compute_capabilities = len(self._architectures)
        for number, architecture in enumerate(self._architectures):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{architecture}"), number)
        if profile:
            shapes = self._builder.create_optimization_profile()
            for name, axes in profile.items():
                shapes.set_shape(name, *zip(*axes, strict=True))
            config.add_optimization_profile(shapes)
        self._log.clear()
        if (engine := self._builder.build_serialized_network(network, config)) is None:
            raise Declines(f"TensorRT's builder refuses it: {self._log.first_error()}")
        return bytes(engine)
