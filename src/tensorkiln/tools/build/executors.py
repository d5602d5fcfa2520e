"""Where jobs run: on this machine, or on the workers of a cluster."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tensorkiln.compiler.identity import host_identity
from tensorkiln.tools.build.process import BUNDLE, Outcome, Request, run_job
from tensorkiln.tools.cluster.connection import Cluster, Node
from tensorkiln.tools.model_files import ModelFiles


@dataclass(frozen=True)
class Assignment:
    request: Request
    files: ModelFiles
    memory: int
    may_continue: Callable[[int], bool]
    """Asks for this much memory in all. A job on a worker is out of reach, and has only what it was given."""
    on_phase: Callable[[str], None]


@dataclass(frozen=True)
class Builder:
    """A machine that runs jobs: this one, or a cluster's `node`."""

    cores: int
    memory: int
    node: Node | None = None

    def takes(self, target: str) -> bool:
        """`host` always means the machine on which the command was given."""
        return not self.node or (
            self.node.takes(target) and (target != "host" or self.node.machine.host == host_identity())
        )


class Executor(ABC):
    @abstractmethod
    def builders(self) -> Sequence[Builder]:
        """As they are now."""

    def expects_builders(self) -> bool:
        """Whether a job that no builder takes should wait for another."""
        return False

    @abstractmethod
    def run(self, builder: Builder, assignment: Assignment) -> Outcome:
        """On success the bundle is in the request's scratch folder. Raises WorkerLostError."""

    def abandon(self) -> None:  # noqa: B027
        """Make every `run` end soon. Jobs on this machine need no telling: they keep asking whether to continue."""


@dataclass(frozen=True)
class LocalExecutor(Executor):
    builder: Builder

    def builders(self) -> Sequence[Builder]:
        return [self.builder]

    def run(self, builder: Builder, assignment: Assignment) -> Outcome:
        return run_job(assignment.request, assignment.may_continue, assignment.on_phase)


@dataclass(frozen=True)
class ClusterExecutor(Executor):
    cluster: Cluster
    memory: int | None
    """The most to use of each worker's."""

    def builders(self) -> Sequence[Builder]:
        return [Builder(n.threads, min(n.memory, self.memory or n.memory), n) for n in self.cluster.nodes()]

    def expects_builders(self) -> bool:
        return self.cluster.expects_workers

    def run(self, builder: Builder, assignment: Assignment) -> Outcome:
        assert builder.node
        node, here = builder.node, Path(assignment.request.scratch)
        assignment.on_phase(f"send to {node.address}")
        source = self.cluster.send(node, assignment.files)
        request = replace(assignment.request, source=source, scratch=str(node.folder / here.name))
        assignment.on_phase(f"build on {node.address}")
        outcome = self.cluster.call(node, partial(_run_on_worker, request, assignment.memory), assignment.memory)
        if outcome.error:
            return replace(outcome, error=outcome.error.replace(source, assignment.request.source))
        if not outcome.stopped:
            assignment.on_phase(f"fetch from {node.address}")
            self.cluster.fetch(node, f"{request.scratch}/{BUNDLE}", here / BUNDLE)
        return outcome

    def abandon(self) -> None:
        self.cluster.abandon()


def _run_on_worker(request: Request, memory: int) -> Outcome:
    """A client that gives up removes its files, and that stops the job."""
    outcome = run_job(request, lambda used: used <= memory and Path(request.source).exists(), lambda phase: None)
    if outcome.error or outcome.stopped:
        shutil.rmtree(request.scratch, ignore_errors=True)
    return outcome
