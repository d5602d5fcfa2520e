"""Where jobs run: on this machine, or on the workers of a cluster."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from tensorkiln.tools.build.process import BUNDLE, Outcome, Request, run_job
from tensorkiln.tools.cluster.connection import Cluster, Node
from tensorkiln.tools.identity import host_identity
from tensorkiln.tools.model_files import ModelFiles


@dataclass(frozen=True)
class Errand:
    request: Request
    files: ModelFiles
    memory: int
    may_continue: Callable[[int], bool]
    """Asks for this much memory in all. A job on a worker is out of reach, and has only what it was given."""
    on_phase: Callable[[str], None]


@dataclass(frozen=True)
class Site:
    cores: int
    memory: int
    node: Node | None = None

    def takes(self, target: str) -> bool:
        """`host` always means the machine on which the command was given."""
        return not self.node or (
            self.node.takes(target) and (target != "host" or self.node.machine.host == host_identity())
        )


class Farm(Protocol):
    def sites(self) -> Sequence[Site]:
        """As they are now."""

    def expects_sites(self) -> bool:
        """Whether a job that no site takes should wait for another."""

    def run(self, site: Site, errand: Errand) -> Outcome:
        """On success the bundle is in the request's scratch folder. Raises WorkerLostError."""

    def abandon(self) -> None:
        """Make every `run` end soon."""


@dataclass(frozen=True)
class LocalFarm:
    site: Site

    def sites(self) -> Sequence[Site]:
        return [self.site]

    def expects_sites(self) -> bool:
        return False

    def run(self, site: Site, errand: Errand) -> Outcome:
        return run_job(errand.request, errand.may_continue, errand.on_phase)

    def abandon(self) -> None:
        """The jobs here keep asking whether they may continue."""


@dataclass(frozen=True)
class ClusterFarm:
    cluster: Cluster
    memory: int | None
    """The most to use of each worker's."""

    def sites(self) -> Sequence[Site]:
        return [Site(node.threads, min(node.memory, self.memory or node.memory), node) for node in self.cluster.nodes()]

    def expects_sites(self) -> bool:
        return self.cluster.expects_workers

    def run(self, site: Site, errand: Errand) -> Outcome:
        assert site.node
        node, here = site.node, Path(errand.request.scratch)
        errand.on_phase(f"send to {node.address}")
        source = self.cluster.send(node, errand.files)
        request = replace(errand.request, source=source, scratch=str(node.folder / here.name))
        errand.on_phase(f"build on {node.address}")
        outcome = self.cluster.call(node, partial(_run_on_worker, request, errand.memory), errand.memory)
        if outcome.error:
            return replace(outcome, error=outcome.error.replace(source, errand.request.source))
        if not outcome.stopped:
            errand.on_phase(f"fetch from {node.address}")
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
