"""Int8 image classifiers, from our quantiser and from ONNX Runtime's: speed, bundle size and agreement with float.

Needs scikit-image, besides what models.py does.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
from photographs import CALIBRATION, HELD_OUT, crops
from turns import rounds_of

from models import BY_NAME, Benchmark, Feed
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.dtypes import Array
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.tools.bench.engines import EXACT_ONNXRUNTIME, ONNXRUNTIME, PEERS, TENSORKILN
from tensorkiln.tools.bench.race import difference


def one_by_one(benchmark: Benchmark, samples: Array) -> list[Feed]:
    return [dict.fromkeys(benchmark.feed, sample[None]) for sample in samples]


def ours(benchmark: Benchmark, samples: Array, path: Path, *options: str) -> Path:
    np.save(data := path.with_suffix(".npy"), samples)
    arguments = ["quantize", benchmark.path, "--calibration", data, "-o", path, *options]
    if (
        done := subprocess.run([sys.executable, "-m", "tensorkiln", *arguments], capture_output=True, text=True)
    ).returncode:
        sys.exit(done.stderr)
    return path


def onnxruntimes(
    benchmark: Benchmark, samples: Array, path: Path, unsigned: bool = False, method: str = "MinMax"
) -> Path:
    """Its defaults, which are QDQ with int8 activations, and weights by channel."""
    ONNXRUNTIME.import_package()
    from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static

    logging.disable(logging.WARNING)
    reader = SimpleNamespace(get_next=partial(next, iter(one_by_one(benchmark, samples)), None))
    options = {"activation_type": QuantType.QUInt8} if unsigned else {}
    with redirect_stdout(None):
        quantize_static(
            benchmark.path, path, reader, per_channel=True, calibrate_method=CalibrationMethod[method], **options
        )
    return path


def bundle_of(model: Path, benchmark: Benchmark, target: str, folder: Path) -> tuple[Path, int]:
    """Where it is saved, and its bytes."""
    build(model, Options(shapes=benchmark.shapes, target=target)).save(bundle := folder / f"{model.stem}-bundle")
    return bundle, sum(file.stat().st_size for file in bundle.iterdir())


def speed(benchmark: Benchmark, arguments: argparse.Namespace, folder: Path) -> None:
    samples = crops(CALIBRATION, 4)
    (feed,) = one_by_one(benchmark, crops(HELD_OUT, 1))
    files = {
        "ours": ours(benchmark, samples, folder / "ours.onnx"),
        "ONNX Runtime's": onnxruntimes(benchmark, samples, folder / "theirs.onnx"),
    }
    float_bundle, float_bytes = bundle_of(benchmark.path, benchmark, arguments.target, folder)
    in_float = partial(TENSORKILN.load(TENSORKILN.import_package(), str(float_bundle), arguments.threads), feed)
    for label, file in files.items():
        bundle, size = bundle_of(file, benchmark, arguments.target, folder)
        paths = {TENSORKILN: bundle} | dict.fromkeys(PEERS, file)
        runs = {
            e.package: partial(e.load(e.import_package(), str(p), arguments.threads), feed) for e, p in paths.items()
        }
        rounds = rounds_of(runs | {"float": in_float}, arguments.rounds)
        cells = [f"{1e3 * median(times[name] for times in rounds):.2f}" for name in rounds[0]]
        for rivals in ([peer.package for peer in PEERS], ["float"]):
            cells.append(f"{median(min(times[name] for name in rivals) / times['tensorkiln'] for times in rounds):.2f}")
        error = difference(runs["tensorkiln"](), [exact_scores(file, [feed])])
        cells += [f"{size / 1e6:.1f}", f"{size / float_bytes:.2f}", f"{error:.0e}"]
        print(f"| {benchmark.name} | {label} | {' | '.join(cells)} |", flush=True)


def exact_scores(model: Path, feeds: list[Feed]) -> Array:
    run = EXACT_ONNXRUNTIME.load(EXACT_ONNXRUNTIME.import_package(), str(model), usable_cpus())
    return np.concatenate([run(feed)[0] for feed in feeds])


def accuracy(benchmark: Benchmark, arguments: argparse.Namespace, folder: Path) -> None:
    samples, feeds = crops(CALIBRATION, arguments.calibration), one_by_one(benchmark, crops(HELD_OUT, arguments.crops))
    quantisers = {
        **{
            f"ours, {m}": partial(ours, benchmark, samples, folder / "ours.onnx", "--method", m)
            for m in ("minmax", "percentile", "mse")
        },
        "ONNX Runtime's, default": partial(onnxruntimes, benchmark, samples, folder / "theirs.onnx"),
        "ONNX Runtime's, uint8 and percentile": partial(
            onnxruntimes, benchmark, samples, folder / "theirs.onnx", True, "Percentile"
        ),
    }
    expected = exact_scores(benchmark.path, feeds)
    print("| quantiser | picks the float model's class | relative RMS error of the scores |")
    for label, quantise in quantisers.items():
        scores = exact_scores(quantise(), feeds)
        same = np.count_nonzero(scores.argmax(axis=1) == expected.argmax(axis=1))
        error = np.linalg.norm(scores - expected) / np.linalg.norm(expected)
        print(f"| {label} | {same} of {len(feeds)} | {error:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "accuracy"], default="speed")
    parser.add_argument("--models", nargs="+", default=["resnet50", "mobilenetv2"], help="for speed")
    parser.add_argument("--target", default="host", help="of our builds; the peers use all that the CPU has")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calibration", type=int, default=24, help="crops to calibrate on, for accuracy")
    parser.add_argument("--crops", type=int, default=150, help="crops of other photographs to judge on")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part == "accuracy":
            accuracy(BY_NAME["resnet50"], arguments, Path(folder))
            return
        times = "tensorkiln ms | ONNX Runtime ms | OpenVINO ms | our float ms"
        print(f"| model | file | {times} | over the faster peer | over float | bundle MB | of float's | difference |")
        for name in arguments.models:
            speed(BY_NAME[name], arguments, Path(folder))


if __name__ == "__main__":
    main()
