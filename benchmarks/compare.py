"""tensorkiln beside ONNX Runtime and OpenVINO, at the same fixed shapes, threads and float32 arithmetic."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from turns import rounds_of

from models import Benchmark, chosen
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.tools.bench.engines import PEERS, TENSORKILN
from tensorkiln.tools.bench.peer_model import write_peer_model
from tensorkiln.tools.bench.race import difference


def compare(benchmark: Benchmark, threads: int, count: int) -> float:
    """Print a row of the table, and return the faster peer's time over ours."""
    bundle = build(benchmark.path, Options(shapes=benchmark.shapes))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "bundle"), Path(folder, "model.onnx")
        bundle.save(ours)
        write_peer_model(benchmark.path, bundle.manifest, {}, theirs)
        paths = {TENSORKILN: ours} | dict.fromkeys(PEERS, theirs)
        runs = {
            e.package: partial(e.load(e.import_package(), str(p), threads), benchmark.feed) for e, p in paths.items()
        }
        rounds = rounds_of(runs, count)
        error = difference(runs["tensorkiln"](), runs["onnxruntime"]())
    speedup = median(min(times[peer.package] for peer in PEERS) / times["tensorkiln"] for times in rounds)
    cells = [f"{1e3 * median(times[name] for times in rounds):.1f}" for name in runs]
    print(f"| {benchmark.name} | {' | '.join(cells)} | {speedup:.2f} | {error:.0e} |", flush=True)
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["main"], help="suites or models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("| model | tensorkiln ms | ONNX Runtime ms | OpenVINO ms | speedup | difference |")
    speedups = [compare(benchmark, arguments.threads, arguments.rounds) for benchmark in chosen(arguments.names)]
    print(f"geometric mean {geometric_mean(speedups):.2f}, worst {min(speedups):.2f}")


if __name__ == "__main__":
    main()
