"""Every ONNX operator that tensorkiln imports, beside ONNX Runtime: `python benchmarks/sweep.py [PATTERN...]`.

Each case runs at a realistic size and at ten times that, compiled for fixed sizes and for symbolic ones. The measure is
CPU time on one thread, with the two taking turns. A line gives our time over ONNX Runtime's in each of the
four settings. The cases that are slower, grow too fast or disagree are listed again at the end.

With `--guesses`, the peer is our own symbolic model, compiled with the true sizes as its typical ones. The ratio is
then what the compiler's guess costs.
"""

import argparse
import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from sweep_cases import CASES
from sweep_cases.notation import Case, Free

import tensorkiln as tk

SCALE = 10
MOST_RATIO = 1.25
MOST_COST_OF_GUESS = 1.3
MOST_EXCESS_GROWTH = 2.0
"""Over the scale, or over ONNX Runtime's growth if that is more. Leaving a cache can cost nearly this much."""
MOST_ERROR = 0.02
"""Of the norm. This notices a wrong answer, and lets integer layers round in their own ways."""
SECONDS = 0.01
"""For one setting. One that seems too slow is measured for ten times as long."""


@dataclass(frozen=True)
class Timing:
    ours: float
    theirs: float
    """NaN if ONNX Runtime cannot run the model."""
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def cpu_times(runs: list[Callable[[], object]], seconds: float) -> list[float]:
    """The lower quartile of each. The least would not do: on a virtual machine the clock sometimes stands still."""
    samples, end = [[] for _ in runs], time.thread_time() + seconds
    while len(samples[0]) < 4 or time.thread_time() < end:
        for run, own in zip(runs, samples, strict=True):
            for _ in range(2):  # The first call warms the caches.
                start = time.thread_time()
                run()
                own.append(time.thread_time() - start)
    return [float(np.quantile(own, 0.25)) for own in samples]


def peer_of(model: onnx.ModelProto) -> ort.InferenceSession | None:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return ort.InferenceSession(model.SerializeToString(), options)
    except (ort_errors.Fail, ort_errors.NotImplemented):
        return None


def agree(ours: np.ndarray, theirs: np.ndarray | list[dict[int, float]]) -> bool:
    theirs = np.array([list(row.values()) for row in theirs]) if isinstance(theirs, list) else theirs
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.astype(np.float32).ravel(), theirs.astype(np.float32).ravel()
    return bool(np.square(ours - theirs).sum() <= MOST_ERROR**2 * np.square(theirs).sum())


def measure(case: Case, compiled: tk.Model, peer: ort.InferenceSession | None, feed: dict[str, np.ndarray]) -> Timing:
    ours = partial(compiled.run, feed)
    if peer is None:
        return Timing(*cpu_times([ours], SECONDS), math.nan, True)
    theirs = partial(peer.run, None, feed)
    agrees = case.is_random or all(map(agree, ours().values(), theirs()))
    timing = Timing(*cpu_times([ours, theirs], SECONDS), agrees)
    return Timing(*cpu_times([ours, theirs], 10 * SECONDS), agrees) if timing.ratio > MOST_RATIO else timing


def sweep(case: Case, is_symbolic: bool) -> list[Timing]:
    """At the usual size and at the larger one."""
    timings = []
    for scale in (1, SCALE):
        arrays = case.arrays(scale)
        if scale == 1 or not is_symbolic:
            model = case.model(arrays, is_symbolic)
            compiled, peer = tk.compile(model, threads=1), peer_of(model)
        timings.append(measure(case, compiled, peer, case.feed(arrays)))
    return timings


def sweep_guesses(case: Case) -> list[Timing]:
    """At the usual size and at the larger one, beside a model that was told that size."""
    model = case.model(case.arrays(1), is_symbolic=True)
    guessed, timings = tk.compile(model, threads=1), []
    for scale in (1, SCALE):
        feed = case.feed(case.arrays(scale))
        shapes = {
            name: [
                tk.Dim(axis.name, typical=size) if isinstance(axis, Free) else size
                for axis, size in zip(case.tensors[name].shape, array.shape, strict=True)
            ]
            for name, array in feed.items()
        }
        runs = [partial(each.run, feed) for each in (guessed, tk.compile(model, shapes=shapes, threads=1))]
        timings.append(Timing(*cpu_times(runs, 3 * SECONDS), True))
    return timings


def faults_of(usual: Timing, large: Timing, most_ratio: float) -> set[str]:
    allowed = MOST_EXCESS_GROWTH * np.fmax(SCALE, large.theirs / usual.theirs)
    tests = {
        "SLOWER": usual.ratio > most_ratio or large.ratio > most_ratio,
        "GROWS": large.ours / usual.ours > allowed,
        "DIFFERS": not (usual.agrees and large.agrees),
    }
    return {fault for fault, is_found in tests.items() if is_found}


def report(case: Case, kinds: list[str]) -> tuple[str, bool]:
    """A line, and whether it has a fault."""
    try:
        pairs = [sweep_guesses(case) if kind == "guessed" else sweep(case, kind == "symbolic") for kind in kinds]
    except tk.TensorkilnError as error:
        return f"{case.name:40}FAILS {error}", True
    most_ratio = MOST_COST_OF_GUESS if "guessed" in kinds else MOST_RATIO
    faults = sorted(set().union(*(faults_of(*pair, most_ratio) for pair in pairs)))
    cells = (f"{each.ours * 1e6:10.0f} {each.ratio:6.2f}".replace("nan", "  -") for pair in pairs for each in pair)
    return f"{case.name:40}{''.join(cells)}  {' '.join(faults)}".rstrip(), bool(faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions; a case runs if one is found in its name")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--only", choices=["fixed", "symbolic"], help="compile for one kind of sizes")
    kind.add_argument("--guesses", action="store_true", help="measure what guessing the typical sizes costs")
    arguments = parser.parse_args()
    cases = [case for case in CASES if any(re.search(each, case.name) for each in arguments.patterns or [""])]
    if not cases:
        parser.error("no case has such a name")
    kinds = ["guessed"] if arguments.guesses else [arguments.only] if arguments.only else ["fixed", "symbolic"]
    titles = (f"{kind}{larger:>4}".rstrip().rjust(17) for kind in kinds for larger in ("", f"x{SCALE}"))
    heading = f"microseconds, and over {'true sizes' if arguments.guesses else 'ONNX Runtime'}"
    print(f"{heading:40}{''.join(titles)}")
    faulty = []
    for case in cases:
        line, has_fault = report(case, kinds)
        print(line, flush=True)
        faulty += [line] * has_fault
    print(f"\n{len(faulty)} of {len(cases)} cases have a fault", *faulty, sep="\n")
    return bool(faulty)


if __name__ == "__main__":
    sys.exit(main())
