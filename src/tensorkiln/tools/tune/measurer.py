"""Builds a model with given choices, checks it and times it. A candidate may crash, so this runs in a worker."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import Compilation, compile_optimized, optimize
from tensorkiln.core.dtypes import Array, DType, dtype_of
from tensorkiln.core.errors import BundleError, RunError
from tensorkiln.core.progress import Progress
from tensorkiln.selection.operands import Operands
from tensorkiln.support.timing import repeat
from tensorkiln.tools.bench.race import difference
from tensorkiln.tools.kernels import kernel_names
from tensorkiln.tools.profile.timeline import TimedModel, Timeline
from tensorkiln.tools.remote.machine import RemoteMachine
from tensorkiln.tools.remote.timed import RemoteTimedModel
from tensorkiln.tools.samples import blaming_samples, complete_inputs
from tensorkiln.tools.tune.trials import Choices, Comparison, DeviceFaultError, Ratio, TrialError, Tunable
from tensorkiln.tools.verify import usual_tolerance
from tensorkiln.tools.worker import Worker

_PROFILE_SECONDS = 0.2
_SHORT_RUN_SECONDS = 0.03


class Measurer:
    """Whole models are timed, so that each kernel finds the caches as a real run leaves them."""

    def __init__(
        self,
        source: str,
        options: Options,
        given: dict[str, Array],
        threads: int,
        connect: Callable[[], RemoteMachine] | None = None,
    ) -> None:
        """With `connect`, the builds run on a remote machine."""
        self._connect = connect
        self._machine: RemoteMachine | None = None
        self._options, self._threads = replace(options, timed=True, incremental=True), threads
        self._optimized = optimize(source, options, Progress())
        self._build = lru_cache(maxsize=2)(self._compile)
        self._default = self._compile(frozenset())
        self._is_on_gpu = bool(self._default.bundle.manifest.device)
        self._feed = complete_inputs(self._default.bundle.manifest, given)
        with blaming_samples(self._feed, given), self._open(self._default) as model:
            runs = repeat(model.run, _PROFILE_SECONDS)
            self._step_seconds, self._calls = np.median([*map(self._seconds_of, runs)], axis=0), runs[0].calls
            self._expected = [output.copy() for output in model.outputs]
            self._gpu_name = model.device_name if self._is_on_gpu and isinstance(model, TimedModel) else ""
        # Two tilings round a different few of their float16 values, so each may be as far off as the tolerance allows.
        in_half = 2 * usual_tolerance([DType.F16]) if options.precision != "float32" else 0
        self._tolerance = max(usual_tolerance(map(dtype_of, self._expected)), in_half)

    def gpu_name(self) -> str:
        """Empty if the kernels run on a CPU."""
        return self._gpu_name

    def kernels(self) -> list[Tunable]:
        """In the order in which they first run. One that these inputs never reach can be neither timed nor checked."""
        names, target, found = kernel_names(self._optimized.groups), self._default.target, []
        for key, steps in _steps_by_key(self._default).items():
            if not self._calls[steps].any():
                continue
            compiled = self._default.planned.step_groups[steps[0]]
            offered = backend_for(target).candidates(Operands(compiled.group.template), self._options.techniques)
            cycles = {candidate.label: candidate.cycles for candidate in offered}
            seconds = float(self._step_seconds[steps].sum())
            found.append(Tunable(key, names[compiled.group], seconds, compiled.kernel.label, cycles))
        return found

    def compare(self, incumbent: Choices, trial: Choices, seconds: float) -> Comparison:
        old, new = (self._build(frozenset(each.items())) if each else self._default for each in (incumbent, trial))
        try:
            pairs = self._take_turns(old, new, seconds)
        except (BundleError, RunError) as error:
            if self._is_on_gpu and not isinstance(error, TrialError):
                raise DeviceFaultError(str(error)) from error
            raise
        old_times, new_times = map(np.array, zip(*pairs, strict=True))
        before, after = _kernel_seconds(old, old_times), _kernel_seconds(new, new_times)
        return Comparison(
            Ratio.of_pairs(new_times.sum(axis=1), old_times.sum(axis=1)),
            {key: Ratio.of_pairs(after[key], before[key]) for key in before},
        )

    def _compile(self, choices: frozenset[tuple[str, str]]) -> Compilation:
        return compile_optimized(self._optimized, "model", replace(self._options, choices=dict(choices)), Progress())

    def _open(self, compilation: Compilation) -> TimedModel | RemoteTimedModel:
        if self._connect is None:
            return TimedModel(compilation, self._feed, self._threads)
        if not (self._machine and self._machine.link.is_open):  # The last candidate may have crashed the runner.
            self._machine = self._connect()
        return RemoteTimedModel(self._machine, compilation, self._feed, self._threads)

    def _take_turns(self, old: Compilation, new: Compilation, seconds: float) -> list[list[Array]]:
        with self._open(old) as old_model, self._open(new) as new_model:
            old_model.run()
            new_model.run()
            self._check(new_model)
            both = (old_model, new_model)
            pairs = repeat(lambda: [*map(self._take_turn, both)], seconds, fewest=6, most=1000, warm_up=False)
            # The first run had fresh memory, which hides a kernel that reads what it never wrote.
            self._check(new_model)
        return pairs

    def _take_turn(self, model: TimedModel | RemoteTimedModel) -> Array:
        if self._step_seconds.sum() < _SHORT_RUN_SECONDS:
            # Much of a short run would be the other build's leavings: cold caches, and threads that still spin.
            model.run()
        timeline = model.run()
        return np.asarray(timeline.control_seconds + self._seconds_of(timeline))

    def _seconds_of(self, timeline: Timeline) -> Array:
        """For each step. On a GPU, the gap before a kernel is spent on copies and timers, which no choice changes."""
        return timeline.busy_seconds if self._is_on_gpu else timeline.step_seconds

    def _check(self, model: TimedModel | RemoteTimedModel) -> None:
        if (error := difference(model.outputs, self._expected)) > self._tolerance:
            raise TrialError(f"its outputs differ from the default's by {error:.1e} of their peak")


def start_measurer(*arguments: object) -> Worker:
    return Worker("the measuring process", Measurer, *arguments)


def _steps_by_key(compilation: Compilation) -> dict[str, list[int]]:
    steps: dict[str, list[int]] = {}
    for number, compiled in enumerate(compilation.planned.step_groups):
        if not compiled.group.on_host:  # The records of a GPU's tier say nothing to the CPU beside it.
            steps.setdefault(compiled.group.key, []).append(number)
    return steps


def _kernel_seconds(compilation: Compilation, step_seconds: Array) -> Mapping[str, Array]:
    """From `[run, step]` to each kernel's time in each run."""
    return {key: step_seconds[:, steps].sum(axis=1) for key, steps in _steps_by_key(compilation).items()}
