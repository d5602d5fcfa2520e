"""What `precision="half"` costs in accuracy on real inputs, beside rounding the same operands to float16.

The inputs are scikit-image's photographs, and a page of Python's manual, as text and as spoken by `espeak-ng`.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import transformers
from photographs import HELD_OUT, crops
from scipy.io import wavfile
from scipy.signal import resample_poly

import tensorkiln as tk
from models import BY_NAME, Feed
from tensorkiln.tools.bench.engines import ONNXRUNTIME

TEXT = " ".join(topics["import"].split())
SAMPLES, SPEECH_RATE = 4, 16_000


def pictures() -> list[Feed]:
    return [{"pixel_values": crop[None]} for crop in crops(HELD_OUT, SAMPLES)]


def passages() -> list[str]:
    return [TEXT[700 * number : 700 * (number + 1)] for number in range(SAMPLES)]


def sentences(name: str, length: int, *inputs: str) -> list[Feed]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoded = (tokenizer(text, truncation=True, max_length=length, return_tensors="np") for text in passages())
    return [{input: each[input] for input in inputs} for each in encoded]


def speech() -> list[Feed]:
    extractor, feeds = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny"), []
    for text in passages():
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["espeak-ng", "-w", file.name, "--stdin"], input=text.encode(), check=True)
            rate, samples = wavfile.read(file.name)
        sound = resample_poly(samples / 32768, SPEECH_RATE, rate)
        feeds.append(dict(extractor(sound, sampling_rate=SPEECH_RATE, return_tensors="np")))
    return feeds


FEEDS = {
    "minilm": lambda: sentences("Xenova/all-MiniLM-L6-v2", 128, "input_ids", "attention_mask", "token_type_ids"),
    "dinov2": pictures,
    "resnet50": pictures,
    "whisper": speech,
    "distilgpt2": lambda: sentences("distilbert/distilgpt2", 64, "input_ids"),
}


def with_float16_operands(path: Path) -> onnx.ModelProto:
    model, nodes = onnx.load(path), []
    for node in model.graph.node:
        for place in (0, 1) if node.op_type in ("Conv", "Gemm", "MatMul") else ():
            half, rounded = f"half {len(nodes)}", f"rounded {len(nodes)}"
            nodes.append(onnx.helper.make_node("Cast", [node.input[place]], [half], to=onnx.TensorProto.FLOAT16))
            nodes.append(onnx.helper.make_node("Cast", [half], [rounded], to=onnx.TensorProto.FLOAT))
            node.input[place] = rounded
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def unoptimised(model: onnx.ModelProto, feeds: list[Feed]) -> np.ndarray:
    """An optimiser might take the casts out."""
    runtime = ONNXRUNTIME.import_package()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return np.array([session.run(None, feed)[0] for feed in feeds])


def bundle_bytes(model: tk.Model) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        return sum(file.stat().st_size for file in Path(folder).iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FEEDS))
    parser.add_argument("--target", default="host")
    arguments = parser.parse_args()
    print("| model | error in half | with float16 operands | ratio | bundle, of float32's |")
    for name in arguments.names:
        path, feeds = BY_NAME[name].path, FEEDS[name]()
        shapes = {input: array.shape for input, array in feeds[0].items()}
        single, half = (
            tk.compile(path, shapes=shapes, target=arguments.target, precision=p) for p in ("float32", "half")
        )
        exact = unoptimised(onnx.load(path), feeds)
        ours = np.array([next(iter(half.run(feed).values())) for feed in feeds])
        error, usual = (
            np.linalg.norm(result - exact) / np.linalg.norm(exact)
            for result in (ours, unoptimised(with_float16_operands(path), feeds))
        )
        size = bundle_bytes(half) / bundle_bytes(single)
        print(f"| {name} | {error:.1e} | {usual:.1e} | {error / usual:.2f} | {size:.2f} |", flush=True)


if __name__ == "__main__":
    main()
