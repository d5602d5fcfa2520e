"""ResNet-50 and a BERT on a GPU, beside eager PyTorch in float32. It exits with 1 if a result is wrong.

For CUDA, PyTorch runs on the same GPU, and both are also timed with their tensors already there. PyTorch has no OpenCL,
so beside that it runs on the CPU. The weights are random, so nothing is downloaded. It needs `transformers`.
"""

import argparse
import io
import sys
import warnings
from collections.abc import Callable
from statistics import median

import torch
from torch_backend import MODELS, TOLERANCE, FirstResult
from turns import rounds_of

import tensorkiln as tk


def measure(name: str, target: str, rounds: int) -> bool:
    torch.manual_seed(0)
    network, inputs = MODELS[name]()
    model, arrays = FirstResult(network).eval(), [x.numpy() for x in inputs]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, file := io.BytesIO(), opset_version=20, dynamo=False)
    expected, ours = model(*inputs), tk.compile(file.getvalue(), target=target)
    place = "cuda" if target == "cuda" else "cpu"
    model.to(place)
    paths: dict[str, Callable[[], torch.Tensor]] = {
        f"tensorkiln on {target}, host tensors": lambda: torch.from_numpy(ours(*arrays)),
        f"PyTorch on {place}, host tensors": lambda: model(*(x.to(place) for x in inputs)).cpu(),
    }
    if target == "cuda":
        feed = {tensor.name: x.cuda() for tensor, x in zip(ours.inputs, inputs, strict=True)}
        output = ours.outputs[0].name
        out = {output: torch.empty_like(expected, device="cuda")}

        def eager() -> torch.Tensor:
            result = model(*feed.values())
            torch.cuda.synchronize()
            return result

        paths["tensorkiln on cuda, device tensors"] = lambda: ours.run(feed, out=out)[output]
        paths["PyTorch on cuda, device tensors"] = eager

    errors = {path: float((run().cpu() - expected).abs().max() / expected.abs().max()) for path, run in paths.items()}
    times = rounds_of(paths, rounds)
    for path, error in errors.items():
        print(f"| {name} | {path} | {1000 * median(each[path] for each in times):.2f} | {error:.0e} |")
    return all(error <= TOLERANCE for error in errors.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("cuda", "opencl"), default="cuda")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.target == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; try --target opencl")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print("| Model | Path | ms | Error |\n|---|---|---|---|")
    with torch.no_grad():
        are_right = [measure(name, arguments.target, arguments.rounds) for name in arguments.model or MODELS]
    return 0 if all(are_right) else 1


if __name__ == "__main__":
    sys.exit(main())
