"""Compile time and memory on generated graphs, each against its limit.

Each compile is a `tensorkiln compile` of its own with an empty cache. Its time is the one that it reports, which
includes importing the compiler, and its memory is the peak resident size, mapped pages included.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tensorkiln

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "compiler" / "scaling"))
import graphs

LONG = ["scalar_chain", "vector_chain", "irregular_chain", "wide_sum", "wide_concat", "wide_layers", "small_layers"]
LONG += ["folded_scales"]
# A process inherits the peak of the one that forks it, so a small one starts the compile.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def compile_cold(path: Path) -> tuple[float, int]:
    """Seconds and bytes. The bundle goes beside the model."""
    command = [sys.executable, "-m", "tensorkiln", "compile", path, "-o", path.with_name("bundle"), "--json"]
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"TENSORKILN_CACHE_DIR": cache}
        done = subprocess.run([sys.executable, "-c", LAUNCHER, *command], env=settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    report, peak = done.stdout.rstrip().rsplit("\n", 1)
    return json.loads(report)["seconds"], int(peak)


def seconds_for(name: str, size: int, repeats: int = 1) -> float:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(getattr(graphs, name)(size), path := Path(folder, "model.onnx"))
        return min(compile_cold(path)[0] for _ in range(repeats))


def show(what: str, figure: float, limit: float, unit: str) -> None:
    print(f"{what:52} {figure:6.2f} {unit:2} limit {limit:<4g} {'ok' if figure <= limit else 'OVER'}", flush=True)


def selects(arguments: argparse.Namespace) -> None:
    for name, size, limit in (("selects", 21, 1), ("selects", 210, 3), ("atan2", 1, 1)):
        show(f"{name}, {size} deep", seconds_for(name, size, repeats=2), limit, "s")


def nodes(arguments: argparse.Namespace) -> None:
    for name in LONG:
        tenth, whole = (seconds_for(name, count) for count in (arguments.nodes // 10, arguments.nodes))
        show(f"{name}, {arguments.nodes} nodes", whole, 20, "s")
        show(f"  over a tenth of that ({tenth:.2f} s)", whole / tenth, 12, "x")


def experts(arguments: argparse.Namespace) -> None:
    for name in ("masked_experts", "routed_experts"):
        few, many = (seconds_for(name, count, repeats=2) for count in (8, 64))
        show(f"{name}, 64 ({many:.2f} s) over 8 ({few:.2f} s)", many / few, 2, "x")


def weights(arguments: argparse.Namespace) -> None:
    size = arguments.megabytes * 1e6
    if shutil.disk_usage(tempfile.gettempdir()).free < 3.5 * size:
        sys.exit(f"this needs {3.5 * size / 1e9:.1f} GB of disk in {tempfile.gettempdir()}")
    for form in arguments.forms:
        with tempfile.TemporaryDirectory() as folder:
            path, width = graphs.heavy(Path(folder), arguments.megabytes, form)
            seconds, peak = compile_cold(path)
            x = np.random.default_rng(0).standard_normal((4, width), np.float32)
            with tensorkiln.load(path.with_name("bundle")) as model:
                np.testing.assert_allclose(model(x), heavy_result(path, x), atol=1e-3)
        show(f"{arguments.megabytes} MB, {form}, runs ({seconds:.1f} s): memory over size", peak / size, 1.5, "x")


def heavy_result(path: Path, x: np.ndarray) -> np.ndarray:
    """In NumPy, with one layer's weights in memory at a time."""
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        copies = (onnx.TensorProto.FromString(stored[name].SerializeToString()) for name in node.input[1:])
        constants = [numpy_helper.to_array(tensor, str(path.parent)) for tensor in copies]
        if node.op_type == "Gemm":
            x = x @ (constants[0].T if node.attribute[0].i else constants[0])
        elif node.op_type == "BatchNormalization":
            scale, shift, mean, variance = constants
            x = (x - mean) / np.sqrt(variance + 1e-5) * scale + shift
        else:
            x = np.tanh(x)
    return x


def main() -> None:
    parts = {part.__name__: part for part in (selects, nodes, experts, weights)}
    forms = ["plain", "transposed", "normed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--megabytes", type=int, default=3000)
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
