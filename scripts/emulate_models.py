"""Whole models in CUDA on the tests' emulator: their error beside ONNX Runtime, and how they would use a GPU.

It needs no GPU, says nothing of speed, and exits with 1 if a result is wrong. The inputs are generated.
"""

import argparse
import sys
from pathlib import Path

import onnxruntime
import pytest

from tensorkiln.codegen.text import cuda_module, device_prelude
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import Compilation, compile_model
from tensorkiln.runtime.model import Model
from tensorkiln.toolchain import nvrtc
from tensorkiln.tools.bench.race import difference
from tensorkiln.tools.samples import complete_inputs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from gpu import emulator
from gpu.tensorrt_stand_in import StandIn

TOLERANCES = {"float32": 1e-4, "half": 1e-2}
"""Of an output's peak."""
FULL_GRID = 108
"""The multiprocessors of an A100."""


def spilled_bytes(compilation: Compilation) -> int:
    """In any of the target's architectures."""
    on_gpu = [each for each in compilation.planned.step_groups if not each.group.on_host]
    sources = {routine.source for each in on_gpu for routine in each.kernel.routines}
    architectures, prelude = compilation.target.architectures, device_prelude("cuda")
    modules = [cuda_module(prelude, text) for text in sources]
    return sum(nvrtc.compile_cuda(module, each).spilled_bytes for module in modules for each in architectures)


def check(file: Path, options: Options) -> bool:
    precision = options.precision
    compilation = compile_model(file, options)
    feed = complete_inputs(compilation.bundle.manifest, {})
    with Model(compilation.bundle) as model, emulator.recording() as launches:
        results = model.run(feed)
    error = difference([*results.values()], onnxruntime.InferenceSession(file).run(None, feed))
    in_mma, in_fma = (sum(getattr(each, f"{unit}_products") for each in launches) for unit in ("mma", "fma"))
    small = [each for each in launches if each.blocks < FULL_GRID]
    cells = (
        file.stem,
        precision,
        f"{error:.0e}",
        f"{in_mma / (in_mma + in_fma or 1):.1%}",
        spilled_bytes(compilation),
        sum(each.conflicts_in_loops for each in launches),
        f"{len(small)} of {len(launches)}",
        max((each.blocks * each.threads for each in small), default=""),
    )
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return error <= TOLERANCES[precision]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--precision", choices=TOLERANCES, action="append")
    parser.add_argument("--offload", choices=["cutlass", "tensorrt"], action="append")
    arguments = parser.parse_args()
    emulator.install()
    if "tensorrt" in (arguments.offload or ()):  # It builds the engines, and ONNX Runtime runs in their place.
        StandIn(pytest.MonkeyPatch(), is_real=True)
    columns = f"Error | In mma | Spills | Conflicts in loops | Under {FULL_GRID} blocks | Most threads in those"
    print(f"| Model | Precision | {columns} |\n{'|---' * 8}|")
    are_right = [
        check(file, Options(target=arguments.target, precision=precision, offload=arguments.offload))
        for file in arguments.files
        for precision in arguments.precision or TOLERANCES
    ]
    return 0 if all(are_right) else 1


if __name__ == "__main__":
    sys.exit(main())
