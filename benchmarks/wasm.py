"""The wasm32 target beside onnxruntime-web, in one Node process and on one thread. Needs node and npm."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from models import FOLDER, Benchmark, chosen
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.tools.bench.engines import ONNXRUNTIME
from tensorkiln.tools.bench.peer_model import write_peer_model
from tensorkiln.tools.bench.race import difference

PEER = "onnxruntime-web@1.31.1"


def install_peer() -> Path:
    if not (folder := FOLDER / PEER).joinpath("package.json").exists():
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, PEER], check=True)
    return folder


def compare(benchmark: Benchmark, peer: Path, count: int, precision: str) -> None:
    """Print a row of the table. The errors are against native ONNX Runtime."""
    bundle = build(benchmark.path, Options(shapes=benchmark.shapes, target="wasm32", precision=precision))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bundle.save(folder / "bundle")
        write_peer_model(benchmark.path, bundle.manifest, {}, folder / "model.onnx")
        for number, tensor in enumerate(bundle.manifest.inputs):
            benchmark.feed[tensor.name].tofile(folder / f"input{number}")
        command = ["node", Path(__file__).with_suffix(".mjs"), folder, peer, str(count)]
        loads, rounds = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        expected = ONNXRUNTIME.load(ONNXRUNTIME.import_package(), str(folder / "model.onnx"), 1)(benchmark.feed)
        errors = [
            difference(
                [np.fromfile(folder / f"{who}{n}", e.dtype).reshape(e.shape) for n, e in enumerate(expected)], expected
            )
            for who in loads
        ]
    cells = [
        *(f"{median(times[who] for times in rounds):.1f}" for who in loads),
        f"{median(times['theirs'] / times['ours'] for times in rounds):.2f}",
        " / ".join(f"{error:.0e}" for error in errors),
        " / ".join(f"{milliseconds:.0f}" for milliseconds in loads.values()),
        f"{len(bundle.library) / 1e3:.0f}",
    ]
    print(f"| {benchmark.name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["mobilenetv2", "minilm"], help="suites or models")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--precision", choices=["float32", "half"], default="float32", help="ours")
    arguments, peer = parser.parse_args(), install_peer()
    print(f"Node {subprocess.check_output(['node', '--version'], text=True).strip()}, {PEER}")
    print("| model | tensorkiln ms | onnxruntime-web ms | speedup | errors | load and first run, ms | module KB |")
    for benchmark in chosen(arguments.names):
        compare(benchmark, peer, arguments.rounds, arguments.precision)


if __name__ == "__main__":
    main()
