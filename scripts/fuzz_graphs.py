"""Compile random ONNX graphs, and compare them with the interpreter and with ONNX Runtime.

    python scripts/fuzz_graphs.py --minutes 10 --first 5000
    python scripts/fuzz_graphs.py --show 5123

An even seed gives a graph of layers, and an odd one a graph that computes with its own symbolic sizes. A refusal or a
huge workspace is a failure. Each seed runs in a process of its own, so that a crash or a hang is reported too.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx.printer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from compiler.differential import check_compiled, check_passes
from compiler.random_graphs import RandomGraph, random_graph
from compiler.random_shapes import random_shape_graph

PATIENCE_SECONDS = 60
Generator = Callable[[int], RandomGraph]
Check = Callable[[Generator, int], None]


def generator_for(seed: int) -> Generator:
    return random_shape_graph if seed % 2 else random_graph


def run_checks(checks: Sequence[Check], seed: int) -> None:
    for check in checks:
        check(generator_for(seed), seed)


def failure_of(checks: Sequence[Check], seed: int) -> str | None:
    process = multiprocessing.get_context("fork").Process(target=run_checks, args=(checks, seed), name=f"seed {seed}")
    process.start()
    process.join(PATIENCE_SECONDS)
    if process.exitcode is None:
        process.kill()
        return f"did not finish in {PATIENCE_SECONDS} s"
    return {0: None, 1: "failed"}.get(process.exitcode, f"was killed by signal {-process.exitcode}")


def show(seed: int) -> None:
    graph = generator_for(seed)(seed).model.graph
    for tensor in graph.initializer:
        data = onnx.numpy_helper.to_array(tensor)
        print(tensor.name, "=", data.tolist() if data.size <= 6 else f"{data.dtype}{list(data.shape)}")
    del graph.initializer[:]
    print(onnx.printer.to_text(graph))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=5, help="how long to go on starting new seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--passes-only", action="store_true", help="compile no C, which is many times faster")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this seed's graph, and check it alone")
    arguments = parser.parse_args()
    os.environ.setdefault("TENSORKILN_VERIFY", "1")
    checks = [check_passes] if arguments.passes_only else [check_passes, check_compiled]
    if arguments.show is not None:
        show(arguments.show)
        run_checks(checks, arguments.show)
        return 0

    deadline, failed = time.monotonic() + 60 * arguments.minutes, []
    for seed in itertools.count(arguments.first):
        if failure := failure_of(checks, seed):
            print(f"seed {seed} {failure}", flush=True)
            failed.append(seed)
        if time.monotonic() > deadline:
            break
    print(f"{seed - arguments.first + 1} graphs, {len(failed)} failed", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
