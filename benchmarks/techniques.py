"""What each technique gives: the time without it over the time with it. Also what symbolic sizes cost."""

import argparse
from dataclasses import replace
from functools import partial

from turns import paired_ratio

from models import Benchmark, chosen
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.techniques import GPU_ONLY, Technique
from tensorkiln.runtime.model import Model

TECHNIQUES = [technique for technique in Technique if technique not in GPU_ONLY]


def row(benchmark: Benchmark, threads: int, seconds: float) -> list[str]:
    usual = Options(shapes=benchmark.shapes)
    variants = [replace(usual, without=frozenset({technique})) for technique in TECHNIQUES]
    bundle, cells = build(benchmark.path, usual), []
    with Model(bundle, threads) as default:
        for options in (*variants, replace(usual, strict_math=True), Options()):
            other = build(benchmark.path, options)
            if other.library == bundle.library:
                cells.append("")
                continue
            with Model(other, threads) as model:
                ratio = paired_ratio(partial(model.run, benchmark.feed), partial(default.run, benchmark.feed), seconds)
            cells.append(f"{ratio:.2f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["main"], help="suites or models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.5, help="for each cell")
    arguments = parser.parse_args()
    print(f"| model | {' | '.join(technique.value for technique in TECHNIQUES)} | strict math | symbolic sizes |")
    for benchmark in chosen(arguments.names):
        print(f"| {benchmark.name} | {' | '.join(row(benchmark, arguments.threads, arguments.seconds))} |", flush=True)


if __name__ == "__main__":
    main()
