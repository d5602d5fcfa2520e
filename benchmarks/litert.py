"""TFLite files beside LiteRT with XNNPACK, at their stored shapes. The difference is from its reference kernels."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from turns import rounds_of

from models import FOLDER, in_wheel
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.frontend.tflite.frontend import TfliteFrontend
from tensorkiln.runtime.model import Model
from tensorkiln.tools.bench.engines import LITERT, REFERENCE_LITERT
from tensorkiln.tools.bench.peer_files import with_fresh_variables, write_for_peers
from tensorkiln.tools.bench.race import difference
from tensorkiln.tools.samples import complete_inputs

PUBLISHED = {
    "face": in_wheel("mediapipe==0.10.21", "mediapipe/modules/face_detection/face_detection_short_range.tflite"),
    "hand": in_wheel("mediapipe==0.10.21", "mediapipe/modules/hand_landmark/hand_landmark_full.tflite"),
    "pitch": in_wheel("basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.tflite"),
}


def published(name: str) -> Path:
    if not (path := FOLDER / f"{name}.tflite").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        PUBLISHED[name](path, {})
    return path


def compare(path: Path, threads: int, count: int) -> float:
    """Print a row of the table, and return LiteRT's time over ours."""
    options = Options(shapes={name: tensor.shape for name, tensor in TfliteFrontend(path).model.main.inputs.items()})
    bundle = build(path, options)
    feed = with_fresh_variables(path, bundle.manifest, options, complete_inputs(bundle.manifest, {}))
    with tempfile.TemporaryDirectory() as folder, Model(bundle, threads) as model:
        theirs = str(write_for_peers(path, bundle.manifest, options, Path(folder), ()))
        peer, reference = (each.load(each.import_package(), theirs, threads) for each in (LITERT, REFERENCE_LITERT))
        expected = reference(feed)
        error = difference(list(model.run(feed).values())[: len(expected)], expected)
        rounds = rounds_of({"ours": partial(model.run, feed), "theirs": partial(peer, feed)}, count)
    speedup = median(times["theirs"] / times["ours"] for times in rounds)
    cells = [f"{1e3 * median(times[name] for times in rounds):.3f}" for name in ("ours", "theirs")]
    print(f"| {path.stem} | {' | '.join(cells)} | {speedup:.2f} | {error:.0e} |", flush=True)
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(PUBLISHED), help=f"files, or any of {', '.join(PUBLISHED)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("| model | tensorkiln ms | LiteRT ms | speedup | difference |")
    paths = [published(name) if name in PUBLISHED else Path(name) for name in arguments.models]
    speedups = [compare(path, arguments.threads, arguments.rounds) for path in paths]
    print(f"geometric mean {geometric_mean(speedups):.2f}, worst {min(speedups):.2f}")


if __name__ == "__main__":
    main()
