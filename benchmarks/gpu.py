"""ResNet-50 and BERT-base on a GPU, beside PyTorch. It exits with 1 if a result of ours is wrong or missing.

The weights are seeded, so nothing is downloaded. It needs `transformers`. Tensors stay on the GPU, and each call is
waited for. We take and give float32 tensors. PyTorch's float16 forms get every advantage: float16 tensors in
channels-last order, folded batch norms, cuDNN's search for algorithms, and fused attention.

PyTorch has no OpenCL, so beside that it runs on the CPU.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
import transformers
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch_backend import FirstResult
from turns import rounds_of

import tensorkiln as tk
from tensorkiln.core.gpu import NVIDIA
from tensorkiln.core.target import find_target

Inputs = tuple[torch.Tensor, ...]
Run = Callable[[], torch.Tensor]

OURS = {"half": "half", "half-any-gpu": "half", "float32": "float32"}
"""Each one's precision. `half-any-gpu` is compiled for plain `cuda`."""
THEIRS = ("torch-half", "torch-half-graph", "torch-half-compiled", "torch-float32")
"""Eager, eager but captured as one CUDA graph, torch.compile with CUDA graphs, and eager without TF32."""
TOLERANCES = {"half": 2e-2, "float32": 1e-3}
"""Of the largest output."""
TOKENS = 128


def resnet50(batch: int) -> tuple[torch.nn.Module, Inputs]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for name, norm in model.named_modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            # As after training, a block adds little to its shortcut. Otherwise each would amplify the rounding.
            norm.weight.fill_(0.25 if name.endswith("layer.2.normalization") else 1)
    model.train()(torch.randn(4, 3, 224, 224))  # Gives the batch norms the statistics of such pictures.
    return model, (torch.randn(batch, 3, 224, 224),)


def bert(batch: int) -> tuple[torch.nn.Module, Inputs]:
    model = transformers.BertModel(transformers.BertConfig(attn_implementation="sdpa"), add_pooling_layer=False)
    lengths = torch.randint(TOKENS // 2, TOKENS, (batch, 1))
    return model, (torch.randint(30000, (batch, TOKENS)), (torch.arange(TOKENS) < lengths).long())


MODELS = {"resnet50": resnet50, "bert": bert}


@dataclass(frozen=True)
class Case:
    model: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model}-{self.batch}"

    def make(self, place: str = "cpu") -> tuple[torch.nn.Module, Inputs]:
        torch.manual_seed(0)
        network, inputs = MODELS[self.model](self.batch)
        return FirstResult(network).eval().to(place), tuple(x.to(place) for x in inputs)


def configure_pytorch() -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def in_half(model: torch.nn.Module, inputs: Inputs) -> tuple[torch.nn.Module, Inputs]:
    model = copy.deepcopy(model)
    for layer in list(model.modules()):
        if isinstance(getattr(layer, "normalization", None), torch.nn.BatchNorm2d):
            layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
            layer.normalization = torch.nn.Identity()
    form = {"dtype": torch.half, "memory_format": torch.channels_last}
    return model.to(**form), tuple(x.to(**form) if x.is_floating_point() else x for x in inputs)


def captured(model: torch.nn.Module, inputs: Inputs) -> Run:
    model(*inputs)  # cuDNN cannot search during a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(*inputs)

    def replay(kept: object = (model, inputs)) -> torch.Tensor:  # The graph holds only their addresses.
        graph.replay()
        return result

    return replay


def pytorch_run(contender: str, model: torch.nn.Module, inputs: Inputs) -> Run:
    if contender != "torch-float32":
        model, inputs = in_half(model, inputs)
    if contender == "torch-half-compiled":
        from torch._inductor import config

        config.autotune_local_cache = False  # What a rehearsal measured on a busy GPU must not be kept.
        torch.compiler.reset()
        model = torch.compile(model, mode="reduce-overhead", dynamic=False)
    launch = captured(model, inputs) if contender == "torch-half-graph" else lambda: model(*inputs)
    wait = torch.cuda.current_stream().synchronize if inputs[0].is_cuda else lambda: None

    def run() -> torch.Tensor:
        result = launch()
        wait()
        return result

    for _ in range(3):  # torch.compile warms up, records its graph, and only then replays it.
        run()
    return run


def our_run(bundle: Path, inputs: Inputs, expected: torch.Tensor) -> Run:
    model, result = tk.load(bundle), torch.empty_like(expected, memory_format=torch.contiguous_format)
    *given, written = (x if x.is_cuda else x.numpy() for x in (*inputs, result))
    feed, out = {t.name: x for t, x in zip(model.inputs, given, strict=True)}, {model.outputs[0].name: written}

    def run() -> torch.Tensor:
        model.run(feed, out=out)
        return result

    return run


def build_ours(case: Case, contenders: Sequence[str], target: str, folder: Path) -> dict[str, str]:
    """Leaves a bundle for each in the folder. Gives the reasons of those that failed."""
    source = folder / f"{case}.onnx"
    torch.onnx.export(*case.make(), source, opset_version=20, dynamo=False)
    compiles = {}
    for contender in contenders:
        options = ["--target", "cuda" if contender == "half-any-gpu" else target, "--precision", OURS[contender]]
        command = [sys.executable, "-m", "tensorkiln", "compile", source, "-o", folder / f"{case}-{contender}"]
        compiles[contender] = subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    messages = {contender: each.communicate()[1].decode() for contender, each in compiles.items()}
    return {contender: messages[contender] for contender, each in compiles.items() if each.returncode}


def rehearse(case: Case, contenders: Sequence[str]) -> dict[str, str]:
    """Fills the caches of torch.compile. A capture that fails may spoil its process, so that is tried here too."""
    model, inputs = case.make("cuda")
    torch.backends.cudnn.benchmark = False
    failures = {}
    for contender in contenders:
        try:
            pytorch_run(contender, model, inputs)
        except Exception as error:
            failures[contender] = f"{type(error).__name__}: {error}"
    return failures


def prepare(cases: Sequence[Case], contenders: Sequence[str], target: str, folder: Path) -> dict[Case, list[str]]:
    """Compiles for all the cases at once. Gives each one's contenders that are ready."""
    ours = [each for each in contenders if each in OURS]
    fragile = [each for each in ("torch-half-compiled", "torch-half-graph") if each in contenders]
    ready = {case: list(contenders) for case in cases}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    with ProcessPoolExecutor(2 * len(cases), get_context("spawn"), configure_pytorch, max_tasks_per_child=1) as pool:
        jobs = [(case, pool.submit(rehearse, case, fragile)) for case in cases if fragile]
        jobs += [(case, pool.submit(build_ours, case, ours, target, folder)) for case in cases if ours]
        for case, job in jobs:
            for contender, reason in job.result().items():
                print(f"{case} {contender} failed: {reason[-2000:]}", file=sys.stderr)
                ready[case].remove(contender)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # No process may be starting up while we time.
    return ready


def measure(case: Case, contenders: Sequence[str], place: str, folder: Path, rounds: int) -> list[str]:
    """Prints a row for each contender. Gives those of ours that are right."""
    model, inputs = case.make(place)
    expected = model(*inputs)
    runs = {
        each: our_run(folder / f"{case}-{each}", inputs, expected) if each in OURS else pytorch_run(each, model, inputs)
        for each in contenders
    }
    times = rounds_of(runs, rounds, seconds=0.15)
    errors = {each: float((run() - expected).abs().max() / expected.abs().max()) for each, run in runs.items()}
    for each in contenders:
        rivals = [other for other in contenders if other in THEIRS and ("half" in other) == ("half" in each)]
        ratio = median(turn[each] / min(turn[other] for other in rivals) for turn in times) if rivals else None
        milliseconds = 1000 * median(turn[each] for turn in times)
        cells = (case.model, case.batch, each, f"{milliseconds:.3f}", f"{ratio:.2f}" if ratio else "")
        print("", *cells, f"{errors[each]:.0e} |", sep=" | ", flush=True)
    return [each for each in contenders if each in OURS and errors[each] <= TOLERANCES[OURS[each]]]


def own_target() -> str:
    major, minor = torch.cuda.get_device_capability()
    return f"cuda:sm_{major}{minor}" if 10 * major + minor in NVIDIA else "cuda"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", help="opencl, or one for CUDA. Default: this GPU's architecture")
    parser.add_argument("--model", choices=MODELS, nargs="+", action="extend")
    parser.add_argument("--batch", type=int, nargs="+", action="extend", help="Default: 1 and 32, or 1 for opencl")
    parser.add_argument("--contender", choices=[*OURS, *THEIRS], nargs="+", action="extend")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Keep the ONNX files and the bundles there")
    arguments = parser.parse_args()
    place = "cpu" if arguments.target and find_target(arguments.target).device != "cuda" else "cuda"
    if place == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; try --target opencl")
    target = arguments.target or own_target()
    usual = [*OURS, *THEIRS] if place == "cuda" else ["half", "float32", "torch-float32"]
    contenders = list(dict.fromkeys(arguments.contender or usual))
    if unusable := [each for each in contenders if each not in usual]:
        parser.error(f"{unusable[0]} needs CUDA")
    batches = arguments.batch or ([1, 32] if place == "cuda" else [1])
    cases = list(dict.fromkeys(Case(model, batch) for batch in batches for model in arguments.model or MODELS))

    configure_pytorch()
    device = torch.cuda.get_device_name() if place == "cuda" else "the CPU"
    print(f"tensorkiln {tk.__version__} for {target}, and PyTorch {torch.__version__} on {device}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        start, ready = time.monotonic(), prepare(cases, contenders, target, folder)
        print(f"Compiling took {time.monotonic() - start:.0f} s. A ratio is to PyTorch's best time in that precision.")
        print("\n | Model | Batch | Contender | ms | Ratio | Error |\n |---|---|---|---|---|---|", flush=True)
        right = [measure(case, ready[case], place, folder, arguments.rounds) for case in cases]
    return 0 if all(set(each) == OURS.keys() & contenders for each in right) else 1


if __name__ == "__main__":
    sys.exit(main())
