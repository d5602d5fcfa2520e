"""The JNI glue in examples/android, built for this machine and called from its JVM."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from compiler.differential import assert_close
from compiler.networks import network
from compiler.targets.runners import FEED, needs, shell
from models import onnxruntime_outputs
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.runtime.arguments import bind_dimensions
from tensorkiln.runtime.bundle import Bundle

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "examples/android/src/main"
REFUSALS = [
    "cut off",
    "prepare has not",
    "one size for each",
    "batch",
    "summary needs an aligned direct buffer",
    "closed",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    needs("javac", "cmake", "gcc")
    jdk, folder = Path(shutil.which("javac")).resolve().parents[1], tmp_path_factory.mktemp("android")
    build(network(), Options(name="predictor")).save(folder / "bundle")
    options = "-DPREDICTOR_BUNDLE=$PWD/bundle '-DCMAKE_C_FLAGS=-Wall -Werror'"
    shell(f"JAVA_HOME='{jdk}' cmake -S '{EXAMPLE}/cpp' -B build {options} && cmake --build build", folder)
    shell(f"javac -d . '{EXAMPLE}/java/com/example/tensorkiln/Predictor.java' '{HERE}/PredictorCheck.java'", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("offset", [4160, 4100], ids=["in place", "copied to align it"])
def test_java_gets_right_answers_and_clear_exceptions(folder, offset):
    bundle = Bundle.read(folder / "bundle")
    (folder / "apk").write_bytes(bytes(offset) + bundle.weights.tobytes() + bytes(100))
    for number, array in enumerate(FEED.values()):
        array.tofile(folder / f"in{number}")
    sizes = bind_dimensions(bundle.manifest.dimensions, bundle.manifest.inputs, [a.shape for a in FEED.values()])
    numbers = " ".join(map(str, [offset, bundle.weights.size, *sizes.values()]))
    lines = shell(f"java -Xcheck:jni -Djava.library.path=build -cp . PredictorCheck {numbers}", folder).splitlines()
    assert [wanted in line for wanted, line in zip(REFUSALS, lines, strict=True)] == [True] * len(REFUSALS), lines
    expected = onnxruntime_outputs(network(), FEED)
    results = {n: np.fromfile(folder / f"out{n}", np.float32).reshape(e.shape) for n, e in enumerate(expected)}
    assert_close(results, expected, "through JNI")
