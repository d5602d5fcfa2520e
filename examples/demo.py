"""A tour: fetch a model, compile it, call it from C and from Python, and time it beside ONNX Runtime."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tensorkiln as tk
from tensorkiln.frontend.hub import fetch

MODEL = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OUT = Path("out")
BUNDLE = OUT / "demo"


def small_network() -> Path:
    """Three convolutions with random weights."""
    random = np.random.default_rng(0)
    nodes, weights, value, channels = [], [], "image", 3
    for layer, width in enumerate((32, 64, 64)):
        filters = random.standard_normal((width, channels, 3, 3), np.float32) / np.float32(3 * channels**0.5)
        weights.append(numpy_helper.from_array(filters, f"filters{layer}"))
        nodes.append(helper.make_node("Conv", [value, f"filters{layer}"], [f"conv{layer}"], pads=[1] * 4))
        value, channels = f"features{layer}", width
        nodes.append(helper.make_node("Relu", [f"conv{layer}"], [value]))
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 64, 64])
    features = helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, [1, channels, 64, 64])
    graph = helper.make_graph(nodes, "small", [image], [features], weights)
    path = OUT / "small.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def shell(*command: str, folder: Path | None = None) -> None:
    print("$", shlex.join(command), flush=True)
    if command[0] in ("tensorkiln", "ziglang"):
        command = (sys.executable, "-m", *command)
    if status := subprocess.run(command, cwd=folder).returncode:
        sys.exit(status)


def main() -> None:
    OUT.mkdir(exist_ok=True)
    heading(f"Fetch {MODEL}")
    try:
        fetch(MODEL)
        source, shapes = MODEL, [f"--shape={name}=1,128" for name in TOKEN_INPUTS]
    except tk.ModelError as error:
        print(f"{error}\nWith no network, the demo uses a small model built in code.")
        source, shapes = str(small_network()), []

    heading("Compile it")
    shell("tensorkiln", "compile", source, "-o", str(BUNDLE), "--name", "demo", *shapes)

    heading("Call it from C")
    compiler = ["cc"] if shutil.which("cc") else ["ziglang", "cc"]
    shell(*compiler, "example.c", "libdemo.so", "-Wl,-rpath,$ORIGIN", "-o", "example", folder=BUNDLE)
    shell("./example", folder=BUNDLE)

    heading("Call it from Python, on the same zeros")
    with tk.load(BUNDLE) as model:
        zeros = {tensor.name: np.zeros(tensor.shape, tensor.dtype) for tensor in model.inputs}
        for name, array in model.run(zeros).items():
            print(f"{name} {list(array.shape)}:", *(f"{value:g}" for value in array.flat[:6]), "...")

    heading("Compare its answers and its speed")
    shell("tensorkiln", "bench", source, *shapes)


if __name__ == "__main__":
    main()
