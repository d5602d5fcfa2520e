"""The image pipeline. The photographs come with scikit-image.

python benchmarks/images.py upscale MODEL   whole jobs, against Pillow + NumPy + ONNX Runtime
python benchmarks/images.py ladder          what each technique adds, on 100 JPEGs and a light model
python benchmarks/images.py large MODEL     the peak memory for one photograph of 12 megapixels
python benchmarks/images.py many            the memory during a job of 5,000 small files

MODEL is an ONNX upscaler that takes RGB from 0 to 255.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import skimage
from onnx import numpy_helper, parser
from PIL import Image

from tensorkiln.compiler.options import Options
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import TARGETS, host
from tensorkiln.images.engine import Arrangement, Engine
from tensorkiln.images.job import Job
from tensorkiln.images.network import Network
from tensorkiln.images.settings import Settings
from tensorkiln.support.cpus import usable_cpus

PHOTOGRAPHS = [
    Path(skimage.data_dir, name)
    for name in (
        *("astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "motorcycle_left.png", "motorcycle_right.png"),
        *("hubble_deep_field.jpg", "retina.jpg", "rocket.jpg"),
    )
]
BY_HAND = """
import sys, pathlib, numpy, onnxruntime
from PIL import Image
model, source, output, threads = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(model, options)
pathlib.Path(output).mkdir()
for path in sorted(pathlib.Path(source).iterdir()):
    x = numpy.asarray(Image.open(path).convert("RGB"), numpy.float32).transpose(2, 0, 1)[None]
    (y,) = session.run(None, {session.get_inputs()[0].name: x})
    Image.fromarray(y[0].transpose(1, 2, 0).clip(0, 255).round().astype(numpy.uint8)).save(f"{output}/{path.name}")
"""


def light_model() -> onnx.ModelProto:
    """A residual filter of three layers."""
    model = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        light (float[n, 3, h, w] x) => (float[n, 3, h, w] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, first)
            b = Relu(a)
            c = Conv<pads=[1, 1, 1, 1]>(b, second)
            d = Relu(c)
            e = Conv<pads=[1, 1, 1, 1]>(d, third)
            y = Add(x, e)
        }""")
    random = np.random.default_rng(0)
    for name, channels in {"first": (16, 3), "second": (16, 16), "third": (3, 16)}.items():
        filters = random.standard_normal((*channels, 3, 3), np.float32) / 20
        model.graph.initializer.append(numpy_helper.from_array(filters, name))
    return model


def write_crops(folder: Path, count: int, side: int) -> Path:
    folder.mkdir()
    random = np.random.default_rng(0)
    photographs = [image for path in PHOTOGRAPHS if min((image := Image.open(path).convert("RGB")).size) >= side]
    for number in range(count):
        image = photographs[number % len(photographs)]
        left, top = (random.integers(size - side + 1) for size in image.size)
        image.crop((left, top, left + side, top + side)).save(folder / f"{number:04}.jpg", quality=90)
    return folder


def ours(model: object, source: Path, output: Path) -> list[str]:
    return [
        sys.executable,
        "-m",
        "tensorkiln",
        "images",
        str(model),
        str(source),
        "-o",
        str(output),
        "--range",
        "0:255",
    ]


def upscale(work: Path, model: Path, rounds: int) -> None:
    """Each job is a process of its own, so start-up and a compile from a warm cache count."""
    for label, extension in (("PNG", ".png"), ("JPEG", ".jpg")):
        source, mine, theirs = (work / f"{label}-{role}" for role in ("in", "ours", "theirs"))
        source.mkdir()
        for path in PHOTOGRAPHS:
            Image.open(path).convert("RGB").save(source / (path.stem + extension), quality=90)
        by_hand = [sys.executable, "-c", BY_HAND, model, source, theirs, str(usable_cpus())]
        run_quietly(ours(model, PHOTOGRAPHS[1], work / "warm"))
        times = [(timed(ours(model, source, mine), mine), timed(by_hand, theirs)) for _ in range(rounds)]
        pairs = [(mine / path.name, path) for path in theirs.iterdir()]
        print(
            f"{len(pairs)} photographs as {label}: {median(a for a, _ in times):.2f} s against "
            f"{median(b for _, b in times):.2f} s, {median(b / a for a, b in times):.2f} times as fast; "
            f"the files are at most {max(a.stat().st_size / b.stat().st_size for a, b in pairs):.2f} times as large"
        )
        if label == "PNG":
            errors = [np.abs(np.asarray(Image.open(a), np.int16) - Image.open(b)) for a, b in pairs]
            print(f"  pixels differ by at most {max(map(np.max, errors))}, and {max(map(np.mean, errors)):.4%} at all")


def run_quietly(command: list[object]) -> None:
    if (outcome := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(outcome.stderr)


def timed(command: list[object], output: Path) -> float:
    shutil.rmtree(output, ignore_errors=True)
    start = time.perf_counter()
    run_quietly(command)
    return time.perf_counter() - start


class Unpooled(Engine):
    """Has a new workspace and a new result for every run."""

    def _run(self, pixels, out):
        self._model._resources()._idle.clear()
        return super()._run(pixels, np.empty_like(out))


class Rung(Job):
    def __init__(self, network: Network, engine: type[Engine], arrangement: Arrangement | None) -> None:
        super().__init__(network, Settings(), Progress())
        self._engine, self._arrangement = engine, arrangement

    def _start_engine(self, pictures):
        if self._arrangement is None:
            return super()._start_engine(pictures)
        return self._engine(self._network, self._tiler, self._arrangement)


def ladder(work: Path, count: int, rounds: int) -> None:
    """Only the model is scalar at the bottom: Pillow's codecs keep their vector code. Compiling is not counted."""
    source, output = write_crops(work / "in", count, 512), work / "out"
    TARGETS["scalar"] = replace(host(), vector_bytes=4)
    scalar, vector = (Network(light_model(), Options(target=target), Progress()) for target in ("scalar", "host"))
    alone, together = Arrangement(lanes=1, threads=1, pictures=1), Arrangement(1, usable_cpus(), 1)
    rungs = {
        "scalar, one thread": (scalar, Unpooled, alone),
        "+ pooled buffers": (scalar, Engine, alone),
        f"+ {usable_cpus()} threads": (scalar, Engine, together),
        "+ SIMD": (vector, Engine, together),
        "+ overlap": (vector, Engine, None),
    }
    times = {name: [] for name in rungs}
    for _ in range(rounds):
        for name, rung in rungs.items():
            shutil.rmtree(output, ignore_errors=True)
            start, job = time.perf_counter(), Rung(*rung)
            job.transform(source, output)
            times[name].append(time.perf_counter() - start)
            assert job.report.done == count, job.report
    bottom = median(next(iter(times.values())))
    for name, seconds in times.items():
        print(f"{name:20}{count / median(seconds):8.1f} pictures/s {bottom / median(seconds):6.1f}x")


def watch(command: list[str]) -> tuple[list[float], float]:
    """Megabytes in memory every 20 ms, and their peak."""
    resident, peak = [], 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, ValueError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak, now = (int(size) * 1024 / 1e6 for size in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
                resident.append(now)
            time.sleep(0.02)
    assert process.returncode == 0, command
    return resident, peak


def large(work: Path, model: Path) -> None:
    Image.open(PHOTOGRAPHS[4]).resize((4000, 3000), Image.Resampling.BICUBIC).save(work / "large.jpg", quality=90)
    start = time.perf_counter()
    _, peak = watch(ours(model, work / "large.jpg", work / "out"))
    width, height = Image.open(work / "out/large.jpg").size
    print(f"4000x3000 to {width}x{height}: {time.perf_counter() - start:.1f} s, at most {peak:.0f} MB")


def many(work: Path, count: int) -> None:
    onnx.save(light_model(), model := work / "light.onnx")
    watch(ours(model, PHOTOGRAPHS[1], work / "warm"))
    for files in (count // 10, count):
        resident, peak = watch(ours(model, write_crops(work / f"in{files}", files, 128), work / f"out{files}"))
        fifths = ", ".join(f"{part.max():.0f}" for part in np.array_split(resident, 5))
        print(f"{files} files: at most {peak:.0f} MB; in each fifth of the time {fifths}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("part", choices=["upscale", "ladder", "large", "many"])
    options.add_argument("model", nargs="?", type=Path)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--count", type=int, help="how many files the ladder or the long job has")
    given = options.parse_args()
    if given.part in ("upscale", "large") and given.model is None:
        options.error(f"{given.part} needs a MODEL")
    with tempfile.TemporaryDirectory() as folder:
        match given.part:
            case "upscale":
                upscale(Path(folder), given.model, given.rounds)
            case "ladder":
                ladder(Path(folder), given.count or 100, given.rounds)
            case "large":
                large(Path(folder), given.model)
            case "many":
                many(Path(folder), given.count or 5000)


if __name__ == "__main__":
    main()
