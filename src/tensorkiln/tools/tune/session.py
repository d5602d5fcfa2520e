"""Tunes a model file: connects the tuner to a measurer in a worker process, here or on a cluster."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.records import Scope, update_choices
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import TensorkilnError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target, find_tiers
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.tools.cluster.connection import Cluster, ClusterError
from tensorkiln.tools.remote.link import UnreachableError
from tensorkiln.tools.remote.machine import RemoteMachine
from tensorkiln.tools.tune.budget import Outcome, Tuner
from tensorkiln.tools.tune.cluster import ClusterMeasurer
from tensorkiln.tools.tune.measurer import start_measurer
from tensorkiln.tools.tune.trials import Choices, Comparison, TrialError

_LEAST_PATIENCE_SECONDS = 20.0
_PATIENCE = 4
"""A comparison has hung if it overruns by this many times the longest overrun of those that finished."""


class MeasurerProxy(Protocol):
    """A measurer in another process."""

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any: ...


@dataclass(frozen=True)
class Session:
    """Where the candidates are measured."""

    measurer: MeasurerProxy
    scope: Scope
    threads: int


@contextmanager
def on_this_machine(source: str, options: Options, given: dict[str, Array], threads: int | None) -> Iterator[Session]:
    scope, threads = Scope.here(find_target(options.target), options.strict_math), threads or usable_cpus()
    with start_measurer(source, options, given, threads) as worker:
        yield Session(worker, scope, threads)


@contextmanager
def on_cluster(
    cluster: Cluster, source: str, options: Options, given: dict[str, Array], threads: int | None
) -> Iterator[Session]:
    with cluster, ClusterMeasurer(cluster, source, options, given, threads) as measurer:
        yield Session(measurer, measurer.scope, measurer.threads)


@contextmanager
def on_remote_machine(
    command: Sequence[str], source: str, options: Options, given: dict[str, Array], threads: int | None
) -> Iterator[Session]:
    """Tunes the one tier of the target that the remote machine would choose."""
    tiers = find_tiers(options.target)
    if (platform := tiers[0].platform) == "wasm32":
        raise UnsupportedError("wasm32 cannot be tuned: a module has no clock to time its kernels with")
    if backend_for(tiers[0]).has_accelerator:
        raise UnsupportedError(f"--via tunes kernels for a CPU, and those of {options.target} run on a GPU")
    with RemoteMachine(command, platform) as machine:
        facts = machine.facts()
    target, threads = facts.best_of(tiers), threads or facts.cpus
    scope = Scope(facts.cpu, target.tier, options.strict_math, "" if target.name == "host" else platform)
    with tempfile.TemporaryDirectory(prefix="tensorkiln-", ignore_cleanup_errors=True) as scratch:
        connect = partial(RemoteMachine, command, platform, Path(scratch))
        with start_measurer(source, replace(options, target=target.name), given, threads, connect) as worker:
            yield Session(worker, scope, threads)


def tune(session: Session, file: Path, budget: float, progress: Progress) -> Outcome:
    start = time.monotonic()
    update_choices(file, session.scope, {})  # A file that cannot be read or written should fail now, not at the end.
    with progress.phase("profile the default"):
        kernels = session.measurer.call("kernels")
    scope = session.scope._replace(cpu=session.scope.cpu or session.measurer.call("gpu_name"))
    elapsed = time.monotonic() - start
    return Tuner(kernels, _Comparer(session.measurer, elapsed), file, scope, progress).run(budget - elapsed)


class _Comparer:
    """Asks the measurer, with a time limit that covers the C compiler too."""

    def __init__(self, worker: MeasurerProxy, build_seconds: float) -> None:
        self._worker, self._longest_overrun = worker, build_seconds

    def __call__(self, incumbent: Choices, trial: Choices, seconds: float) -> Comparison:
        start, timeout = time.monotonic(), seconds + max(_LEAST_PATIENCE_SECONDS, _PATIENCE * self._longest_overrun)
        try:
            comparison: Comparison = self._worker.call("compare", incumbent, trial, seconds, timeout=timeout)
        except (ClusterError, UnreachableError):
            raise  # no fault of the candidate's
        except TensorkilnError as error:
            raise TrialError(str(error)) from error
        self._longest_overrun = max(self._longest_overrun, time.monotonic() - start - seconds)
        return comparison
