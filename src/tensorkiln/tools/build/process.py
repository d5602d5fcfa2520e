"""One compile in a process of its own, watched from outside, so that nothing it does can harm another."""

import gc
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

from tensorkiln.compiler.records import Scope, update_choices
from tensorkiln.core.errors import TensorkilnError
from tensorkiln.core.progress import Progress
from tensorkiln.runtime.manifest import NAME_PATTERN
from tensorkiln.support.cpus import limit_cpus
from tensorkiln.support.processes import EXIT_SECONDS, Child, describe_exit
from tensorkiln.tools.build.jobs import Job, Recorded
from tensorkiln.tools.memory import tree_memory

BUNDLE = "bundle"
"""Where in a job's scratch folder the result appears."""

_SAMPLE_SECONDS = 0.02
_WATCHING_SHARE = 0.05
"""Of a core. Finding a process's children takes longer on a machine with many processes."""
_LINES_OF_LAST_WORDS = 10


@dataclass(frozen=True)
class Request:
    job: Job
    source: str
    """The job's, as a path on the machine that runs it."""
    choices: Recorded
    cores: int
    scratch: str


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    stopped: bool = False
    """The watcher ended it."""
    kernels: Sequence[str] = ()
    """Their keys."""
    timings: Mapping[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    peak_bytes: int = 0


def run_job(request: Request, may_continue: Callable[[int], bool], on_phase: Callable[[str], None]) -> Outcome:
    """`may_continue` is asked often, with the most memory that the job and its C compilers have yet used."""
    start, peak, outcome, grace = time.monotonic(), 0, None, 0.0
    Path(request.scratch).mkdir()
    log = Path(request.scratch, "log")
    with log.open("wb") as stream:
        # With its temporary files in the scratch folder, being killed leaves nothing elsewhere.
        child = Child(_answer, stream, {**os.environ, "TMPDIR": request.scratch})
    try:
        child.connection.send(request)
        while outcome is None:
            before = time.thread_time()
            peak = max(peak, tree_memory(child.process.pid))
            if not may_continue(peak):
                outcome = Outcome(stopped=True)
            elif child.connection.poll(max(_SAMPLE_SECONDS, (time.thread_time() - before) / _WATCHING_SHARE)):
                if isinstance(message := child.connection.recv(), Outcome):
                    outcome = message
                else:
                    on_phase(message)
    except (EOFError, OSError):
        grace = EXIT_SECONDS
    finally:
        status = child.stop(grace)
    outcome = outcome or Outcome(_describe_crash(status, log))
    return replace(outcome, seconds=time.monotonic() - start, peak_bytes=peak)


def _describe_crash(status: int, log: Path) -> str:
    last_words = log.read_text(errors="replace").splitlines()[-_LINES_OF_LAST_WORDS:] if log.exists() else []
    return "\n".join([f"the compiling process {describe_exit(status)}", *last_words])


def _answer(connection: Connection) -> None:
    """The child's side."""
    gc.set_threshold(100_000)  # as the command line does
    request = connection.recv()
    try:
        outcome = _compile(request, _Relay(connection))
    except (TensorkilnError, OSError, MemoryError) as error:
        outcome = Outcome(str(error) or type(error).__name__)
    connection.send(outcome)


def _compile(request: Request, progress: Progress) -> Outcome:
    from tensorkiln.compiler.options import Options
    from tensorkiln.compiler.pipeline import compile_model
    from tensorkiln.frontend.source import default_name

    limit_cpus(request.cores)
    job, records = request.job, Path(request.scratch, "records.jsonl")
    prefix = job.name if NAME_PATTERN.fullmatch(job.name) else default_name(f"{job.name}.onnx")
    options = replace(Options(**job.options), name=prefix, target=job.target, records=records)
    # The client's records are filed under this machine's CPU, so that a worker builds what the client would.
    for tier in options.tiers:
        update_choices(records, Scope.here(tier, options.strict_math), request.choices[tier.tier])
    compilation = compile_model(request.source, options, progress)
    with progress.phase("save"):
        compilation.bundle.save(Path(request.scratch, BUNDLE))
    kernels = sorted({group.key for group in compilation.optimized.groups})
    return Outcome(kernels=kernels, timings=dict(progress.seconds))


class _Relay(Progress):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def report(self, phase: str, done: int, total: int | None) -> None:
        if total is None:
            self._connection.send(phase)
