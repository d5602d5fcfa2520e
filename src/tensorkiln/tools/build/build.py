"""A whole build: check each job, run those that are stale, and install and remember what they give."""

import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.core.errors import InputError, TensorkilnError
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.tools.build.admission import COMPILER_BYTES, Task
from tensorkiln.tools.build.dispatch import Dispatcher, Ended
from tensorkiln.tools.build.executors import Builder, ClusterExecutor, Executor, LocalExecutor
from tensorkiln.tools.build.freshness import check
from tensorkiln.tools.build.install import check_destination, install
from tensorkiln.tools.build.jobs import BuildFile, Job, Observer, Result, Status
from tensorkiln.tools.build.process import BUNDLE
from tensorkiln.tools.build.state import Cost, State, exclusive_state
from tensorkiln.tools.cluster.connection import Cluster, ClusterError
from tensorkiln.tools.memory import free_memory, own_memory

_SHARE_OF_FREE_MEMORY = 0.9


@dataclass(frozen=True)
class Resources:
    memory: int | None = None
    jobs: int | None = None
    scheduler: str | None = None


@dataclass(frozen=True)
class Report:
    results: list[Result]
    """In the order of the jobs."""
    interrupted: bool
    error: str | None
    """What went wrong with the cluster as a whole."""


def build_all(build_file: BuildFile, resources: Resources, observer: Observer) -> Report:
    """Ctrl-C, or the loss of the cluster, cancels the jobs that have not finished."""
    results: dict[Job, Result] = {}
    interrupted, failure = False, None
    try:
        with (
            exclusive_state(build_file.output, observer.notice) as state,
            closing(_Build(build_file, state).run(resources, observer)) as finishing,
        ):
            for result in finishing:
                results[result.job] = result
                observer.finished(result)
    except KeyboardInterrupt:
        interrupted = True
    except ClusterError as error:
        failure = str(error)
    return Report([results.get(job) or Result(job, Status.CANCELLED) for job in build_file.jobs], interrupted, failure)


@dataclass(frozen=True)
class _Build:
    build_file: BuildFile
    state: State

    def run(self, resources: Resources, observer: Observer) -> Generator[Result, None, None]:
        tasks = []
        for job in self.build_file.jobs:
            try:
                if stale := check(job, self._folder(job), self.state):
                    check_destination(self._folder(job), self._earlier_files(job))
                    tasks.append(Task.estimate(stale, stale.files.bytes, self.state.costs.get(job.folder)))
                else:
                    yield Result(job, Status.UNCHANGED)
            except (TensorkilnError, OSError) as error:
                yield Result(job, Status.FAILED, error=str(error))
        if tasks:
            with _open_executor(resources, observer) as executor:
                dispatcher = Dispatcher(executor, self.state.scratch, resources.jobs, observer)
                with closing(dispatcher.run(tasks)) as ending:
                    yield from map(self._finish, ending)

    def _finish(self, ended: Ended) -> Result:
        stale, outcome, error = ended.task.stale, ended.outcome, ended.outcome.error
        job, folder = stale.job, self._folder(stale.job)
        if ended.scratch:
            if not error:
                try:
                    names = install(ended.scratch / BUNDLE, folder, self._earlier_files(job))
                    outputs = {name: self.state.digest(folder / name) for name in names}
                    self.state.records[job.folder] = stale.record(outcome.kernels, outputs)
                except (TensorkilnError, OSError) as failure:
                    error = f"cannot save the bundle: {failure}"
            shutil.rmtree(ended.scratch, ignore_errors=True)
        if outcome.stopped or not outcome.error:
            self._remember_cost(ended)
        with suppress(OSError):  # A full disk is reported by the job, and again at the end.
            self.state.save()
        status = Status.FAILED if error else Status.BUILT
        measured = (outcome.seconds, outcome.peak_bytes, outcome.timings)
        return Result(job, status, stale.reason, error, *measured, ended.worker)

    def _remember_cost(self, ended: Ended) -> None:
        name, outcome = ended.task.stale.job.folder, ended.outcome
        seconds, peak = outcome.seconds, outcome.peak_bytes
        if "compile C" not in outcome.timings:
            # It was cut short or found its code in the cache, and the next build may have to do everything.
            earlier = self.state.costs.get(name) or Cost(seconds, peak + COMPILER_BYTES, 0)
            seconds, peak = max(seconds, earlier.seconds), max(peak, earlier.peak_bytes)
        self.state.costs[name] = Cost(seconds, peak, ended.task.source_bytes)

    def _folder(self, job: Job) -> Path:
        return self.build_file.output / job.folder

    def _earlier_files(self, job: Job) -> list[str]:
        record = self.state.records.get(job.folder)
        return list(record.outputs) if record else []


@contextmanager
def _open_executor(resources: Resources, observer: Observer) -> Iterator[Executor]:
    if resources.scheduler:
        with Cluster(resources.scheduler, observer.notice) as cluster:
            yield ClusterExecutor(cluster, resources.memory)
        return
    own = own_memory()
    memory = resources.memory - own if resources.memory else int(free_memory() * _SHARE_OF_FREE_MEMORY)
    if memory <= 0:
        raise InputError(f"--memory leaves nothing for the jobs, since this process itself takes {own / 1e6:.0f} MB")
    yield LocalExecutor(Builder(resources.jobs or usable_cpus(), memory))
