"""What a model costs apart from running it: compile time, file sizes and memory, and the runtime's own overheads."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from turns import paired_ratio

import tensorkiln as tk
from models import Benchmark, chosen
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.symbolic import typical
from tensorkiln.support.cpus import usable_cpus


def command_seconds(benchmark: Benchmark, folder: Path) -> float:
    """The whole `tensorkiln compile` command, from starting Python to the saved bundle."""
    shapes = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in benchmark.shapes.items()]
    command = [
        sys.executable,
        "-m",
        "tensorkiln",
        "compile",
        str(benchmark.path),
        "-o",
        str(folder / "bundle"),
        *shapes,
    ]
    start = time.perf_counter()
    subprocess.run(
        command, env=os.environ | {"TENSORKILN_CACHE_DIR": str(folder / "cache")}, check=True, capture_output=True
    )
    return time.perf_counter() - start


def arena_over_live_set(benchmark: Benchmark) -> float:
    planned = compile_model(benchmark.path, Options(shapes=benchmark.shapes)).planned
    steps = range(len(planned.plan.steps))
    live = max(sum(typical(a.bytes) for a in planned.allocations if a.first_step <= n <= a.last_step) for n in steps)
    return planned.plan.sizes.evaluate([])[planned.plan.arena_bytes] / live


def print_row(benchmark: Benchmark) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cold, warm = command_seconds(benchmark, folder), command_seconds(benchmark, folder)
        library = next(folder.glob("bundle/*.so")).stat().st_size
        bundle = sum(file.stat().st_size for file in folder.glob("bundle/*"))
    sizes = f"{library / 1e3:.0f} | {bundle / 1e6:.1f} | {benchmark.path.stat().st_size / 1e6:.1f}"
    print(
        f"| {benchmark.name} | {cold:.1f} | {warm:.1f} | {sizes} | {arena_over_live_set(benchmark):.2f} |", flush=True
    )


def print_overheads(benchmark: Benchmark) -> None:
    text = '<ir_version: 8, opset_import: ["" : 17]> tiny (float[8] x) => (float[8] y) { y = Relu(x) }'
    call = partial(tk.compile(onnx.parser.parse_model(text)).run, {"x": np.ones(8, np.float32)})
    print(f"A call to a one-operator model: {min(timeit.repeat(call, number=10_000, repeat=5)) * 100:.1f} us")

    run = partial(tk.compile(benchmark.path, shapes=benchmark.shapes).run, benchmark.feed)
    run()
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(1)
    print(f"CPU time in an idle second: {(time.process_time() - before) * 1e3:.1f} ms")
    for factor in (2, 4, 16):
        with tk.compile(benchmark.path, shapes=benchmark.shapes, threads=factor * usable_cpus()) as crowded:
            ratio = paired_ratio(partial(crowded.run, benchmark.feed), run, 2)
        print(f"{benchmark.name} with {factor} threads for each CPU: {ratio:.2f} times the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["main"], help="suites or models")
    benchmarks = chosen(parser.parse_args().names)
    print("| model | cold s | warm s | library kB | bundle MB | ONNX MB | arena over live set |")
    for benchmark in benchmarks:
        print_row(benchmark)
    print_overheads(min(benchmarks, key=lambda benchmark: benchmark.path.stat().st_size))


if __name__ == "__main__":
    main()
