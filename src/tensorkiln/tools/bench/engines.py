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


TENSORKILN = Engine("tensorkiln", _load_tensorkiln)
ONNXRUNTIME = Engine("onnxruntime", _load_onnxruntime)
EXACT_ONNXRUNTIME = Engine("onnxruntime", partial(_load_onnxruntime, exact=True))
"""As a reference. By default, its 8-bit products can saturate on x86 CPUs without VNNI."""
PLAIN_ONNXRUNTIME = Engine("onnxruntime", partial(_load_onnxruntime, exact=True, optimize=False))
"""For the valid models that its optimiser fails on, such as a quantised one that is cut off after a weight."""
PEERS = (ONNXRUNTIME, Engine("openvino", _load_openvino))
