"""tensorkiln beside ONNX Runtime and OpenVINO, at the same fixed shapes and threads. The peers compute in float32."""

import argparse
import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from turns import rounds_of

from models import Benchmark, chosen
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.runtime.model import Model
from tensorkiln.tools.bench.engines import PEERS, TENSORKILN
from tensorkiln.tools.bench.peer_model import write_peer_model
from tensorkiln.tools.bench.race import difference


def compare(benchmark: Benchmark, threads: int, count: int, options: Options) -> float:
    """Print a row of the table, and return the faster peer's time over ours."""
    bundle = build(benchmark.path, replace(options, shapes=benchmark.shapes))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "bundle"), Path(folder, "model.onnx")
        bundle.save(ours)
        write_peer_model(benchmark.path, bundle.manifest, {}, theirs)
        paths = {TENSORKILN: ours} | dict.fromkeys(PEERS, theirs)
        runs = {}
        for engine, path in paths.items():
            try:
                runs[engine.package] = partial(engine.load(engine.import_package(), str(path), threads), benchmark.feed)
            except RuntimeError:
                if engine.package != "openvino":  # It refuses a pool that is larger than its image.
                    raise
        if options.precision != "float32":
            single = Model(build(benchmark.path, Options(shapes=benchmark.shapes, target=options.target)), threads)
            runs["float32"] = partial(single.run, benchmark.feed)
        rounds = rounds_of(runs, count)
        error = difference(runs["tensorkiln"](), runs["onnxruntime"]())
    speedup = median(min(times.get(peer.package, math.inf) for peer in PEERS) / times["tensorkiln"] for times in rounds)
    names = [*(engine.package for engine in paths), *["float32"] * ("float32" in runs)]
    cells = [f"{1e3 * median(times[name] for times in rounds):.3g}" if name in runs else "" for name in names]
    if "float32" in runs:
        cells.append(f"{median(times['float32'] / times['tensorkiln'] for times in rounds):.2f}")
    print(f"| {benchmark.name} | {' | '.join(cells)} | {speedup:.2f} | {error:.0e} |", flush=True)
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["main"], help="suites or models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--precision", choices=["float32", "half"], default="float32", help="ours")
    parser.add_argument("--target", default="host", help="of our builds; the peers use all that the CPU has")
    arguments = parser.parse_args()
    options = Options(precision=arguments.precision, target=arguments.target)
    beside_float32 = "our float32 ms | over that | " * (options.precision != "float32")
    print(f"| model | tensorkiln ms | ONNX Runtime ms | OpenVINO ms | {beside_float32}speedup | difference |")
    speedups = [compare(each, arguments.threads, arguments.rounds, options) for each in chosen(arguments.names)]
    print(f"geometric mean {geometric_mean(speedups):.2f}, worst {min(speedups):.2f}")


if __name__ == "__main__":
    main()
