"""Runs the waiting jobs as room appears, and tries again those that outgrew their room or lost their worker."""

import os
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tensorkiln.core.errors import TensorkilnError
from tensorkiln.tools.build.admission import Grant, Task, admit, spare_memory
from tensorkiln.tools.build.executors import Assignment, Builder, Executor
from tensorkiln.tools.build.jobs import Observer
from tensorkiln.tools.build.process import Outcome, Request
from tensorkiln.tools.cluster.connection import WorkerLostError

_POLL_SECONDS = 0.25
_MOST_LOSSES = 3
"""A job that keeps losing its worker may be what kills them."""


@dataclass(frozen=True)
class Ended:
    task: Task
    outcome: Outcome
    scratch: Path | None = None
    worker: str | None = None


class Dispatcher:
    def __init__(self, executor: Executor, scratch: Path, most_jobs: int | None, observer: Observer) -> None:
        self._executor, self._scratch, self._most_jobs, self._observer = executor, scratch, most_jobs, observer
        self._waiting: list[Task] = []
        self._running: dict[Future[Outcome], tuple[Grant, Path]] = {}
        self._accounts, self._stopping = threading.Lock(), threading.Event()

    def run(self, tasks: Sequence[Task]) -> Generator[Ended, None, None]:
        """Each task once. Closing the iterator, as Ctrl-C does, ends the jobs that are running."""
        self._waiting = list(tasks)
        with ThreadPoolExecutor(len(tasks)) as threads:
            try:
                while self._waiting or self._running:
                    builders = self._executor.builders()
                    yield from self._refuse_unplaceable(builders)
                    self._start_admitted(builders, threads)
                    if self._running:
                        done, _ = wait(self._running, _POLL_SECONDS, FIRST_COMPLETED)
                        yield from filter(None, map(self._conclude, done))
                    elif self._waiting:
                        self._stopping.wait(_POLL_SECONDS)
            except BaseException:
                self._stopping.set()
                self._executor.abandon()
                raise

    def _refuse_unplaceable(self, builders: Sequence[Builder]) -> Iterator[Ended]:
        for task in [t for t in self._waiting if not t.ceiling(builders) and not self._executor.expects_builders()]:
            self._waiting.remove(task)
            yield Ended(task, Outcome(_why_unplaceable(task.stale.job.target, builders)))

    def _start_admitted(self, builders: Sequence[Builder], threads: ThreadPoolExecutor) -> None:
        with self._accounts:
            most = self._most_jobs - len(self._running) if self._most_jobs else len(self._waiting)
            for grant in admit(self._waiting, builders, self._grants(), most):
                self._waiting.remove(grant.task)
                stale, scratch = grant.task.stale, self._scratch / os.urandom(8).hex()
                request = Request(stale.job, str(stale.files.model), stale.choices, grant.cores, str(scratch))
                on_phase, may_continue = partial(self._observer.working, stale.job), partial(self._may_continue, grant)
                assignment = Assignment(request, stale.files, grant.memory, may_continue, on_phase)
                on_phase("start")
                self._running[threads.submit(self._executor.run, grant.builder, assignment)] = (grant, scratch)

    def _may_continue(self, grant: Grant, used: int) -> bool:
        """A job may grow into memory that no other job has been promised."""
        with self._accounts:
            if grant.memory < used <= min(grant.ceiling, grant.memory + spare_memory(grant.builder, self._grants())):
                grant.memory = used
            return used <= grant.memory and not self._stopping.is_set()

    def _grants(self) -> list[Grant]:
        return [grant for grant, _ in self._running.values()]

    def _conclude(self, future: Future[Outcome]) -> Ended | None:
        with self._accounts:
            grant, scratch = self._running.pop(future)
        task = grant.task
        try:
            outcome = future.result()
        except WorkerLostError as error:
            task.losses += 1
            if task.losses < _MOST_LOSSES:
                self._wait_again(task, "lost its worker")
                return None
            outcome = Outcome(f"{error}, as were {_MOST_LOSSES - 1} others while they built this")
        except (TensorkilnError, OSError) as error:
            outcome = Outcome(str(error))
        if outcome.stopped:
            if outcome.peak_bytes <= grant.ceiling or grant.cores > 1:
                task.memory, task.most_cores = 2 * outcome.peak_bytes, 1
                self._wait_again(task, f"outgrew the {grant.memory / 1e6:.0f} MB that it had")
                return None
            limit = (
                "its memory cap" if grant.ceiling == task.stale.job.memory_cap else "all the memory there is for jobs"
            )
            outcome = replace(outcome, error=f"it needs more than {limit}, {grant.ceiling / 1e6:.0f} MB")
        return Ended(task, outcome, scratch, grant.builder.node.address if grant.builder.node else None)

    def _wait_again(self, task: Task, why: str) -> None:
        self._observer.working(task.stale.job, None)
        self._observer.notice(f"{task.stale.job.folder} {why}, and will start again")
        self._waiting.append(task)


def _why_unplaceable(target: str, builders: Sequence[Builder]) -> str:
    if not builders:
        return "the cluster has no workers"
    if any(builder.takes(target) for builder in builders):
        return "the workers that take this target have no memory"
    if any(builder.node and builder.node.takes(target) for builder in builders):
        return "`host` means this machine, and no worker has the same CPU and C library; choose a named target"
    return f"no worker takes this target: start one with the resource TARGET:{target}=1, or with no TARGET resource"
