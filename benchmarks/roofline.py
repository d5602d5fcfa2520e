"""Checks the profiler: its times against a run with no timers, and its verdicts on operators whose limits are known."""

import argparse
import sys
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from tensorkiln.cli.display import format_seconds
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build, compile_model
from tensorkiln.core.progress import Progress
from tensorkiln.runtime.model import Model
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.support.timing import latency, repeat
from tensorkiln.tools.profile.ceilings import Ceilings, measure_ceilings
from tensorkiln.tools.profile.measure import analyse
from tensorkiln.tools.profile.timeline import TimedModel
from tensorkiln.tools.profile.verdict import Bound
from tensorkiln.tools.samples import complete_inputs

ROUNDS, TURN_SECONDS = 7, 0.25
MOST_DISAGREEMENT, LEAST_SHARE_OF_CEILING = 0.1, 0.8


def check_total(path: Path, threads: int, ceilings: Ceilings) -> bool:
    """The two builds take turns, so that a noisy machine slows them alike."""
    compilation = compile_model(path, Options(timed=True))
    feed = complete_inputs(compilation.bundle.manifest, {})
    timelines, latencies = [], []
    with TimedModel(compilation, feed, threads) as timed, Model(build(path, Options()), threads) as plain:
        for _ in range(ROUNDS):
            timelines += repeat(timed.run, TURN_SECONDS)
            latencies += repeat(lambda: latency(plain.run, feed), TURN_SECONDS)
    kernels, whole = analyse(compilation, feed, timed.dimensions, timelines, ceilings).seconds, median(latencies)
    finding = f"kernels {kernels * 1e3:.2f} ms, with no timers {whole * 1e3:.2f} ms ({kernels / whole - 1:+.1%})"
    return report(path.name, finding, abs(kernels / whole - 1) <= MOST_DISAGREEMENT)


def check_verdict(title: str, model: onnx.ModelProto, expected: Bound, threads: int) -> bool:
    """A ceiling is the best of its trials, so each round sets the kernel's best run against ceilings just measured."""
    compilation = compile_model(model, Options(timed=True))
    feed = complete_inputs(compilation.bundle.manifest, {})
    kernels = []
    with TimedModel(compilation, feed, threads) as timed:
        for _ in range(ROUNDS):
            ceilings = measure_ceilings(threads, Progress(), TURN_SECONDS)
            best = min(repeat(timed.run, 2 * TURN_SECONDS), key=lambda timeline: timeline.step_seconds.sum())
            kernels += analyse(compilation, feed, timed.dimensions, [best], ceilings).kernels
    kernel = sorted(kernels, key=lambda kernel: kernel.per_second(kernel.verdict.ceiling_seconds))[ROUNDS // 2]
    verdict, share = kernel.verdict, kernel.per_second(kernel.verdict.ceiling_seconds)
    finding = f"{verdict.bound}, {format_seconds(kernel.timing.seconds)}, {share:.0%} of the {verdict.ceiling} ceiling"
    is_fast_enough = share >= LEAST_SHARE_OF_CEILING or expected is Bound.OVERHEAD
    return report(title, finding, verdict.bound is expected and is_fast_enough)


def report(title: str, finding: str, passed: bool) -> bool:
    print(f"{'ok' if passed else 'FAILED':7}{title:18} {finding}", flush=True)
    return passed


def parse(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')


def vector_add(length: int) -> onnx.ModelProto:
    return parse(f"add (float[{length}] a, float[{length}] b) => (float[{length}] c) {{ c = Add(a, b) }}")


def matrix_product(side: int) -> onnx.ModelProto:
    model = parse(f"product (float[{side}, {side}] a) => (float[{side}, {side}] c) {{ c = MatMul(a, b) }}")
    weights = np.random.default_rng(0).standard_normal((side, side), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "b"))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file, such as ResNet-50")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    arguments = parser.parse_args()
    threads = arguments.threads
    ceilings = measure_ceilings(threads, Progress())
    levels = ", ".join(f"{level.name} {level.write / 1e9:.0f}" for level in ceilings.levels)
    print(f"threads: {threads}; FMA peak {ceilings.flops_per_second / 1e9:.0f} GFLOP/s; an add in GB/s: {levels}")
    results = [
        check_total(arguments.model, threads, ceilings),
        check_verdict("add of 100 million", vector_add(100_000_000), Bound.BANDWIDTH, threads),
        check_verdict("matmul of 1024^3", matrix_product(1024), Bound.COMPUTE, threads),
        check_verdict("add of 16", vector_add(16), Bound.OVERHEAD, threads),
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
