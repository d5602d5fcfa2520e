"""ResNet-50 and a BERT through `torch.compile`, beside the same models through ONNX and in eager PyTorch.

The weights are random, so nothing is downloaded. It needs `transformers`, and exits with 1 if a result is wrong.
"""

import argparse
import io
import sys
import time
import warnings
from collections.abc import Callable
from statistics import median

import torch
import transformers
from turns import paired_ratio, rounds_of

import tensorkiln as tk

TOLERANCE = 1e-3
"""Of the largest output."""


class FirstResult(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def resnet50() -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model(torch.randn(2, 3, 64, 64))  # Gives the batch norms statistics of their own.
    return model, (torch.randn(1, 3, 224, 224),)


def bert() -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """Of MiniLM's size, on 128 tokens."""
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return transformers.BertModel(config), (torch.randint(30000, (1, 128)), (torch.arange(128) < 120).long()[None])


MODELS = {"resnet50": resnet50, "bert": bert}


def measure(name: str, threads: int, rounds: int) -> bool:
    torch.manual_seed(0)
    network, inputs = MODELS[name]()
    model, arrays = FirstResult(network).eval(), [x.numpy() for x in inputs]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, file := io.BytesIO(), opset_version=20, dynamo=False)
    through_onnx = tk.compile(file.getvalue(), threads=threads)
    compiled = torch.compile(model, backend="tensorkiln", fullgraph=True, options={"threads": threads})
    start = time.perf_counter()
    compiled(*inputs)
    first_call = time.perf_counter() - start

    paths: dict[str, Callable[[], torch.Tensor]] = {
        "backend": lambda: compiled(*inputs),
        "ONNX": lambda: torch.from_numpy(through_onnx(*arrays)),
        "eager": lambda: model(*inputs),
    }
    expected, times = model(*inputs), rounds_of(paths, rounds)
    errors = {path: float((run() - expected).abs().max() / expected.abs().max()) for path, run in paths.items()}
    for path, error in errors.items():
        print(f"| {name} | {path} | {1000 * median(each[path] for each in times):.2f} | {error:.0e} |")
    ratio = paired_ratio(paths["backend"], paths["ONNX"], rounds / 2)
    print(
        f"{name}: the backend takes {ratio:.3f} of ONNX's time; its first call took {first_call:.0f} s", file=sys.stderr
    )
    return all(error <= TOLERANCE for error in errors.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print("| Model | Path | ms | Error |\n|---|---|---|---|")
    with torch.no_grad():
        are_right = [measure(name, arguments.threads, arguments.rounds) for name in arguments.model or MODELS]
    return 0 if all(are_right) else 1


if __name__ == "__main__":
    sys.exit(main())
