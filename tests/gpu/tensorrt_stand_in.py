"""TensorRT's runtime, with ONNX Runtime in each engine's place. It works on the device's memory, in the given stream.

It holds its caller to TensorRT's documented rules: shapes within the profile, an aligned address for every tensor, and
a workspace that is as large as it asked for.
"""

import ctypes
import enum
import hashlib
import importlib.util
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from gpu.environment import cuda_driver
from tensorkiln.compiler.providers.tensorrt import dividing, engines
from tensorkiln.runtime import tensorrt

needs_tensorrt = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="the extra tensorrt is not installed"
)
WORKSPACE_BYTES = 1000
Diagnostics = enum.Enum("Diagnostics", {name: 1 << n for n, name in enumerate(tensorrt._INVALIDITIES)})


@dataclass
class Built:
    model: onnx.ModelProto
    profile: dict
    engine: bytes

    @property
    def operators(self):
        return [node.op_type for node in self.model.graph.node]


class StandIn:
    """With `is_real`, TensorRT itself parses and builds. Otherwise only the operators named below are refused."""

    def __init__(self, monkeypatch, is_real=False):
        self.built, self.unparsed, self.unbuilt, self.runs, self.diagnostics = [], set(), set(), 0, 0
        base, own = engines.Builder if is_real else object, self

        class Builder(base):
            def __init__(self, *arguments):
                super().__init__(*arguments if is_real else ())

            def check(self, subgraph):
                refuse(subgraph, own.unparsed, "the parser")
                return super().check(subgraph) if is_real else None

            def build(self, subgraph, profile):
                refuse(subgraph, own.unbuilt, "the builder")
                text = subgraph.to_onnx()
                engine = super().build(subgraph, profile) if is_real else hashlib.sha256(text).digest() + b"odd"
                own.built.append(Built(onnx.load_from_string(text), profile, engine))
                return engine

        module = SimpleNamespace(
            EngineValidity=SimpleNamespace(INVALID=True),
            EngineInvalidityDiagnostics=Diagnostics,
            ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED="user"),
            TensorIOMode=SimpleNamespace(INPUT="input"),
        )
        if is_real:
            module = SimpleNamespace(**vars(tensorrt.bindings()))
        else:
            monkeypatch.setattr(tensorrt, "log", lambda: SimpleNamespace(clear=list, first_error=lambda: "no reason"))
        module.Runtime, self.module = lambda log: self, module
        monkeypatch.setattr(tensorrt, "bindings", lambda: module)
        monkeypatch.setattr(dividing, "Builder", Builder)

    def get_engine_validity(self, code):
        return self.diagnostics and self.module.EngineValidity.INVALID, self.diagnostics

    def deserialize_cuda_engine(self, code):
        code = bytes(code)
        return Engine(self, next(each for each in reversed(self.built) if each.engine == code))


def refuse(subgraph, operators, who):
    if found := [node.proto.op_type for node in subgraph.nodes if node.proto.op_type in operators]:
        raise engines.Declines(f"{who} refuses {found[0]}")


class Engine:
    def __init__(self, owner, built):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(built.model.SerializeToString(), options)
        self.owner, self.profile, graph = owner, built.profile, built.model.graph
        self.types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
        self.inputs, self.outputs = [x.name for x in graph.input], [x.name for x in graph.output]
        self.num_io_tensors = len(self.types)

    def create_runtime_config(self):
        return SimpleNamespace(set_execution_context_allocation_strategy=lambda strategy: None)

    def create_execution_context(self, config):
        return Context(self)

    def get_tensor_shape(self, name):
        return tuple(-1 if axis.dim_param else axis.dim_value for axis in self.types[name].shape.dim)

    def get_tensor_mode(self, name):
        return self.owner.module.TensorIOMode.INPUT if name in self.inputs else None

    def run(self, feed):
        return dict(zip(self.outputs, self.session.run(None, feed), strict=True))


class Context:
    def __init__(self, engine):
        self.engine, self.feed, self.results, self.addresses = engine, {}, None, {}

    def set_input_shape(self, name, shape):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self.engine.types[name].elem_type)
        self.feed[name], self.results = np.zeros(shape, dtype), None
        ranges = self.engine.profile.get(name) or [(size,) * 3 for size in self.engine.get_tensor_shape(name)]
        return all(least <= size <= most for size, (least, _, most) in zip(shape, ranges, strict=True))

    def get_tensor_shape(self, name):
        self.results = self.results or self.engine.run(self.feed)
        return (self.feed | self.results)[name].shape

    def update_device_memory_size_for_shapes(self):
        return WORKSPACE_BYTES

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address and address % 256 == 0

    def set_device_memory(self, address, size):
        self.workspace = address, np.full(size, 0xFF, np.uint8)

    def execute_async_v3(self, stream):
        driver, stream = cuda_driver(), c_void_p(stream)

        def copy(function, to, start, array):
            error = array.size and function(c_void_p(to), c_void_p(start), c_size_t(array.nbytes), stream)
            assert not (error := error or driver.cuStreamSynchronize(stream)), f"CUDA error {error}"

        for name, array in self.feed.items():
            driver.cuMemHostAlloc(ctypes.byref(pinned := c_void_p()), c_size_t(array.nbytes + 1), 0)
            copy(driver.cuMemcpyDtoHAsync_v2, pinned.value, self.addresses[name], array)
            ctypes.memmove(array.ctypes.data, pinned, array.nbytes)
            driver.cuMemFreeHost(pinned)
        written = [(self.addresses[name], array) for name, array in self.engine.run(self.feed).items()]
        for address, array in (*written, self.workspace):
            copy(driver.cuMemcpyHtoDAsync_v2, address, array.ctypes.data, array)
        # An engine may write a result before it has read all of an operand.
        spans = [(self.addresses[name], array.nbytes) for name, array in self.feed.items()]
        for address, array in (*written, self.workspace):
            overlaps = (max(address, start) < min(address + array.nbytes, start + size) for start, size in spans)
            assert not any(overlaps), "two of the engine's buffers overlap"
            spans.append((address, array.nbytes))
        self.engine.owner.runs += 1
        return self.workspace[1].size == WORKSPACE_BYTES


def has_gpu_for_tensorrt():
    """One of an architecture that TensorRT for RTX builds for by default, with a driver for CUDA 13."""
    driver, numbers = cuda_driver(), [ctypes.c_int() for _ in range(3)]
    driver.cuDriverGetVersion(ctypes.byref(numbers[0]))
    for number, attribute in zip(numbers[1:], (75, 76), strict=True):  # The compute capability's two parts.
        driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, 0)
    version, major, minor = (number.value for number in numbers)
    return version >= 13000 and 10 * major + minor in (80, 86, 89, 120, 121)
