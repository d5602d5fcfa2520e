"""Builds 35 generated jobs under a memory budget that fits only two of the largest, and then builds them again.

Memory is watched from outside: the sum of the resident sizes of the command and all that it starts.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

TARGETS = ["host", "x86_64-linux:avx2", "x86_64-linux:sse2", "x86_64-linux:avx512", "x86_64-linux"]
SHARES_OF_LARGEST = [1, 1, 0.5, 0.25, 0.1, 0.02, 0.005]
LAYERS = 4
BUDGET_IN_LARGEST_JOBS = 2.6


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    most_jobs: int
    compilers_seen: int
    report: dict


def write_model(path: Path, megabytes: float, seed: int) -> None:
    """A stack of dense layers, with its weights in a file beside it."""
    width, random = int((megabytes * 1e6 / 4 / LAYERS) ** 0.5), np.random.default_rng(seed)
    nodes, weights = [], []
    for n in range(LAYERS):
        nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"h{n}"]))
        nodes.append(helper.make_node("Relu", [f"h{n}"], [f"x{n + 1}"]))
        weights.append(numpy_helper.from_array(random.random((width, width), np.float32) - 0.5, f"w{n}"))
    ends = [[helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [8, width])] for n in (0, LAYERS)]
    model = helper.make_model(helper.make_graph(nodes, "dense", *ends, weights))
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=path.with_suffix(".data").name)


def write_models(folder: Path, largest: float, seed: int) -> None:
    for number, share in enumerate(SHARES_OF_LARGEST):
        write_model(folder / f"m{number}.onnx", largest * share, seed + number)


def write_list(file: Path, output: str, models: int, targets: list[str]) -> Path:
    tables = (f'[[model]]\nsource = "m{n}.onnx"\ntargets = {json.dumps(targets)}\n' for n in range(models))
    file.write_text("\n".join([f'output = "{output}"\n', *tables]))
    return file


def watch_build(file: Path, cache: Path, *arguments: str) -> Run:
    command = [sys.executable, "-m", "tensorkiln", "build", str(file), "--json", *arguments]
    start, peak, most_jobs, compilers = time.perf_counter(), 0, 0, set()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile("w+") as log:
        root = psutil.Popen(command, stdout=out, stderr=log, env=os.environ | {"TENSORKILN_CACHE_DIR": str(cache)})
        while root.poll() is None:
            total = jobs = 0
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    # Between fork and exec a child shows its parent's pages as its own.
                    if process is root or process.cmdline() != process.parent().cmdline():
                        total += process.memory_info().rss
                        jobs += process.ppid() == root.pid
                        compilers |= {process.pid} if process.name() == "zig" else set()
            peak, most_jobs = max(peak, total), max(most_jobs, jobs)
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        out.seek(0)
        log.seek(0)
        if root.returncode:
            sys.exit(log.read())
        return Run(seconds, peak, most_jobs, len(compilers), json.load(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=float, default=150, help="megabytes of weights in the largest models")
    parser.add_argument("--jobs", default="8", help="more than the budget fits, so that memory is what holds them back")
    parser.add_argument("--targets", type=int, default=len(TARGETS), help="fewer, for a quick trial")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(folder, arguments.largest, seed=0)
        alone = watch_build(write_list(folder / "one.toml", "one", 1, ["host"]), folder / "own cache", "--jobs=1")
        largest = alone.report["jobs"][0]["peak_bytes"]
        budget = int(BUDGET_IN_LARGEST_JOBS * largest)
        print(f"The largest job alone takes {largest / 1e6:.0f} MB. The budget is {budget / 1e6:.0f} MB.\n")
        print("| Build | Jobs built | Seconds | Peak MB | Most at once | Jobs that compiled C | clang and lld seen |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        file = write_list(folder / "tensorkiln.toml", "out", len(SHARES_OF_LARGEST), TARGETS[: arguments.targets])
        for label in ("First, with a cold cache", "Nothing changed", "New weights"):
            if label == "New weights":
                write_models(folder, arguments.largest, seed=100)
            run = watch_build(file, folder / "cache", f"--memory={budget}", f"--jobs={arguments.jobs}")
            compiled = sum("compile C" in job["timings"] for job in run.report["jobs"])
            figures = [
                run.report["built"],
                f"{run.seconds:.2f}",
                f"{run.peak_bytes / 1e6:.0f}",
                run.most_jobs,
                compiled,
            ]
            print("|", " | ".join(map(str, [label, *figures, run.compilers_seen])), "|", flush=True)
            if run.peak_bytes > budget:
                sys.exit("That is over the budget.")


if __name__ == "__main__":
    main()
