"""Timing a model beside other engines. They take turns, so that a noisy machine slows them alike."""

import math
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorkiln import __version__
from tensorkiln.compiler.options import Options
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import RunError
from tensorkiln.core.progress import Progress
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.tools.bench.engine_process import Startup, engine_process
from tensorkiln.tools.bench.engines import LITERT, PEERS, TENSORKILN, Engine
from tensorkiln.tools.remote.machine import RemoteMachine
from tensorkiln.tools.remote.model import RemoteModel
from tensorkiln.tools.samples import blaming_samples
from tensorkiln.tools.worker import Worker

_TURN_SECONDS = 0.25
_REST_SECONDS = 0.1
"""Lets the previous engine's threads stop spinning."""


@dataclass(frozen=True)
class Measurement:
    engine: str
    version: str
    runs: int
    median_seconds: float
    p90_seconds: float
    p99_seconds: float
    runs_per_second: float
    load_seconds: float
    first_run_seconds: float
    peak_memory_bytes: int
    speedup: float
    """This engine's time over tensorkiln's: the median over the rounds."""
    difference: float | None
    """See `difference`; None where that is not finite."""


@dataclass(frozen=True)
class Report:
    engines: list[Measurement]
    """tensorkiln comes first."""
    failures: dict[str, str]
    """Why a peer could not run the model."""


def bench(
    bundle: Bundle,
    inputs: dict[str, Array],
    threads: int,
    seconds: float,
    progress: Progress,
    source: Path | None = None,
    options: Options | None = None,
) -> Report:
    """Time each engine for about `seconds`. Given the bundle's `source` and `options`, its peers take part."""
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        paths = {TENSORKILN: Path(folder, "bundle")}
        bundle.save(paths[TENSORKILN])
        if source and (peers := _peers_for(source)):
            from tensorkiln.tools.bench.peer_files import with_fresh_variables, write_for_peers

            options = options or Options()
            paths |= dict.fromkeys(
                peers, write_for_peers(source, bundle.manifest, options, Path(folder), options.outputs or ())
            )
            inputs = with_fresh_variables(source, bundle.manifest, options, inputs)
        return race(paths, inputs, threads, seconds, progress)


def _peers_for(source: Path) -> list[Engine]:
    from tensorkiln.frontend.source import frontend_for  # Timing a bundle needs no frontend.

    engines = frontend_for(source).engines
    return [peer for peer in (*PEERS, LITERT) if peer.package in engines and peer.is_installed]


class Processor(NamedTuple):
    cpu: str
    tier: str


def bench_via(
    command: Sequence[str],
    bundle: Bundle,
    inputs: dict[str, Array],
    given: Collection[str],
    threads: int | None,
    seconds: float,
    progress: Progress,
) -> tuple[Report, int, Processor]:
    """Time it on a remote machine, which has no peers. Also gives the threads that it used, and what it ran on."""
    with ExitStack() as stack:
        with progress.phase("load on the device"):
            machine = stack.enter_context(RemoteMachine(command, bundle.manifest.platform))
            model = RemoteModel(machine, bundle, threads)
            with blaming_samples(inputs, given):
                outputs = list(model.run(inputs).values())
        startup = Startup(__version__, model.load_seconds, model.context.last_run_seconds, outputs)
        entrant = _Entrant(startup, lambda: machine.facts().peak_memory_bytes)
        rounds = math.ceil(seconds / _TURN_SECONDS)
        with progress.phase("measure"):
            for done in range(1, rounds + 1):
                times = model.context.run_again(seconds / rounds).seconds.tolist()
                entrant.rounds.append(times[1:] or times)  # The first had to wake the threads.
                progress.report("measure", done, rounds)
                if sum(map(sum, entrant.rounds)) >= seconds:
                    break
        report = Report([_measure(TENSORKILN, entrant, entrant)], {})
        return report, model.threads, Processor(machine.facts().cpu, model.tier)


@dataclass
class _Entrant:
    startup: Startup
    peak_memory: Callable[[], int]
    rounds: list[list[float]] = field(default_factory=list)


def race(
    paths: Mapping[Engine, Path], inputs: dict[str, Array], threads: int, seconds: float, progress: Progress
) -> Report:
    """`paths` has each engine's model, starting with tensorkiln's."""
    entrants: dict[Engine, _Entrant] = {}
    processes: dict[Engine, Worker] = {}
    failures: dict[str, str] = {}

    @contextmanager
    def dropping_on_failure(engine: Engine) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if engine == TENSORKILN:
                raise
            failures[engine.package] = str(error)
            entrants.pop(engine, None)

    with ExitStack() as stack:
        for engine, path in paths.items():
            with progress.phase(f"load {engine.package}"), dropping_on_failure(engine):
                process = processes[engine] = stack.enter_context(engine_process(engine, path, threads, inputs))
                entrants[engine] = _Entrant(process.call("run_first"), partial(process.call, "peak_memory"))
        rounds = math.ceil(seconds / _TURN_SECONDS)
        with progress.phase("measure"):
            for done in range(1, rounds + 1):
                for engine, entrant in list(entrants.items()):
                    time.sleep(_REST_SECONDS)
                    with dropping_on_failure(engine):
                        entrant.rounds.append(processes[engine].call("time_runs", seconds / rounds))
                progress.report("measure", done, rounds)
        return Report([_measure(e, entrant, entrants[TENSORKILN]) for e, entrant in entrants.items()], failures)


def _measure(engine: Engine, entrant: _Entrant, ours: _Entrant) -> Measurement:
    times = np.concatenate(entrant.rounds)
    median, p90, p99 = np.percentile(times, [50, 90, 99]).tolist()
    ratios = [np.median(theirs) / np.median(own) for theirs, own in zip(entrant.rounds, ours.rounds, strict=True)]
    # The state pairs of variables come last, and a peer does not give them.
    disagreement = difference(ours.startup.outputs[: len(entrant.startup.outputs)], entrant.startup.outputs)
    return Measurement(
        engine=engine.package,
        version=entrant.startup.version,
        runs=times.size,
        median_seconds=median,
        p90_seconds=p90,
        p99_seconds=p99,
        runs_per_second=float(1 / times.mean()),
        load_seconds=entrant.startup.load_seconds,
        first_run_seconds=entrant.startup.first_run_seconds,
        peak_memory_bytes=entrant.peak_memory(),
        speedup=float(np.median(ratios)),
        difference=disagreement if math.isfinite(disagreement) else None,
    )


def difference(got: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest error as a share of its output's largest value. Infinite if shapes, NaNs or infinities differ."""
    if [array.shape for array in got] != [array.shape for array in expected]:
        return math.inf
    worst = 0.0
    for ours, theirs in zip(got, expected, strict=True):
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        ours, theirs = ours[finite].astype(float), theirs[finite].astype(float)
        worst = max(worst, float(np.abs(ours - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1)))
    return worst
