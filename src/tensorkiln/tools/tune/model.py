"""Tunes a model file: connects the tuner to a rig in a worker process."""

import time
from pathlib import Path

from tensorkiln.compiler import Options
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import TensorkilnError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.records import Scope, update_choices
from tensorkiln.tools.tune.budget import Outcome, Tuner
from tensorkiln.tools.tune.rig import Rig
from tensorkiln.tools.tune.trials import Choices, Comparison, TrialError
from tensorkiln.tools.tune.worker import Worker

_LEAST_PATIENCE_SECONDS = 20.0
_PATIENCE = 4
"""A comparison has hung if it overruns by this many times the longest overrun of those that finished."""


def tune(
    source: str, options: Options, given: dict[str, Array], threads: int, file: Path, budget: float, progress: Progress
) -> Outcome:
    start, scope = time.monotonic(), Scope.here(find_target(options.target), options.strict_math)
    update_choices(file, scope, {})  # so that a file that cannot be read or written fails now, and not at the end
    with Worker(Rig, source, options, given, threads) as worker:
        with progress.phase("profile the default"):
            kernels = worker.call("kernels")
        elapsed = time.monotonic() - start
        return Tuner(kernels, _Comparer(worker, elapsed), file, scope, progress).run(budget - elapsed)


class _Comparer:
    """Asks the rig, with a time limit that covers the C compiler too."""

    def __init__(self, worker: Worker, build_seconds: float) -> None:
        self._worker, self._longest_overrun = worker, build_seconds

    def __call__(self, incumbent: Choices, trial: Choices, seconds: float) -> Comparison:
        start, timeout = time.monotonic(), seconds + max(_LEAST_PATIENCE_SECONDS, _PATIENCE * self._longest_overrun)
        try:
            comparison: Comparison = self._worker.call("compare", incumbent, trial, seconds, timeout=timeout)
        except TensorkilnError as error:
            raise TrialError(str(error)) from error
        self._longest_overrun = max(self._longest_overrun, time.monotonic() - start - seconds)
        return comparison
