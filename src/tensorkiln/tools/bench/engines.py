"""tensorkiln and its peers behind one interface. Each gets the same threads and float32 arithmetic."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from tensorkiln.core.dtypes import Array

Runner = Callable[[dict[str, Array]], list[Array]]


@dataclass(frozen=True)
class Engine:
    package: str
    load: Callable[[ModuleType, str, int], Runner]
    """From the imported package, the model's path and a thread count."""

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def import_package(self) -> ModuleType:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses its silent stub
        return importlib.import_module(self.package)


def _load_tensorkiln(tk: ModuleType, path: str, threads: int) -> Runner:
    model = tk.load(path, threads=threads)
    return lambda inputs: list(model.run(inputs).values())


def _load_onnxruntime(ort: ModuleType, path: str, threads: int, exact: bool = False, optimize: bool = True) -> Runner:
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # fatal only: its errors reach us as exceptions
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def _load_openvino(ov: ModuleType, path: str, threads: int) -> Runner:
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = ov.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


def _load_litert(_: ModuleType, path: str, threads: int, kernels: str = "AUTO") -> Runner:
    """It keeps a model's variables to itself, so it neither takes nor gives their state pairs."""
    litert = importlib.import_module("ai_edge_litert.interpreter")
    engine = litert.Interpreter(path, num_threads=threads, experimental_op_resolver_type=litert.OpResolverType[kernels])
    engine.allocate_tensors()
    inputs, outputs = engine.get_input_details(), engine.get_output_details()
    shapes = {each["name"]: tuple(each["shape"]) for each in inputs}

    def run(feed: dict[str, Array]) -> list[Array]:
        if resized := [each for each in inputs if feed[each["name"]].shape != shapes[each["name"]]]:
            for each in resized:
                shapes[each["name"]] = feed[each["name"]].shape
                engine.resize_tensor_input(each["index"], shapes[each["name"]])
            engine.allocate_tensors()
        for each in inputs:
            engine.set_tensor(each["index"], feed[each["name"]])
        engine.invoke()
        return [engine.get_tensor(each["index"]) for each in outputs]

    return run


TENSORKILN = Engine("tensorkiln", _load_tensorkiln)
ONNXRUNTIME = Engine("onnxruntime", _load_onnxruntime)
EXACT_ONNXRUNTIME = Engine("onnxruntime", partial(_load_onnxruntime, exact=True))
"""As a reference. By default, its 8-bit products can saturate on x86 CPUs without VNNI."""
PLAIN_ONNXRUNTIME = Engine("onnxruntime", partial(_load_onnxruntime, exact=True, optimize=False))
"""For the valid models that its optimiser fails on, such as a quantised one that is cut off after a weight."""
PEERS = (ONNXRUNTIME, Engine("openvino", _load_openvino))
"""Of ONNX models."""
LITERT = Engine("ai_edge_litert", _load_litert)
"""With XNNPACK, as it runs by default."""
REFERENCE_LITERT = Engine("ai_edge_litert", partial(_load_litert, kernels="BUILTIN_REF"))
"""XNNPACK rounds integer layers in another way, but has MediaPipe's operators, which these kernels lack."""


@dataclass(frozen=True)
class ReferenceEngine:
    title: str
    extra: str
    """The one that installs it."""
    attempts: tuple[Engine, Engine]
    """The second is for the models that the first cannot run."""

    @property
    def package(self) -> str:
        return self.attempts[0].package

    @property
    def is_installed(self) -> bool:
        return self.attempts[0].is_installed


REFERENCES = {
    "onnxruntime": ReferenceEngine("ONNX Runtime", "compare", (EXACT_ONNXRUNTIME, PLAIN_ONNXRUNTIME)),
    "litert": ReferenceEngine("LiteRT", "tflite", (REFERENCE_LITERT, LITERT)),
}
"""By their names in `verify --against`."""
