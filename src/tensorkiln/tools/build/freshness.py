"""Decides whether a job must be built, without importing the compiler."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorkiln.compiler.identity import compiler_identity, host_identity
from tensorkiln.compiler.records import recorded_choices
from tensorkiln.core.target import find_tiers
from tensorkiln.frontend import hub
from tensorkiln.toolchain.cache import key_of
from tensorkiln.tools.build.jobs import Job, Recorded
from tensorkiln.tools.build.state import Record, State
from tensorkiln.tools.model_files import ModelFiles

_TUNING = "the tuning records"


@dataclass(frozen=True)
class Stale:
    """A job that must be built, with its inputs as they were before it began: a change meanwhile shows next time."""

    job: Job
    reason: str
    files: ModelFiles
    facts: dict[str, str | None]
    choices: Recorded

    def record(self, kernels: Sequence[str], outputs: dict[str, str | None]) -> Record:
        facts = {**self.facts, _TUNING: _tuning(self.choices, kernels)}
        return Record(facts, list(self.files.data), list(kernels), outputs)


def check(job: Job, folder: Path, state: State) -> Stale | None:
    """None if `folder` holds what building would give. Raises TensorkilnError if the inputs cannot be read."""
    strict_math = job.options.get("strict_math", False)
    choices = {
        tier.tier: recorded_choices(job.options.get("records"), tier, strict_math) for tier in find_tiers(job.target)
    }
    if record := state.records.get(job.folder):
        # While the model's own file is the same, so is its list of external data.
        facts = _facts(job, ModelFiles(hub.locate(job.source), tuple(record.data)), state)
        facts[_TUNING] = _tuning(choices, record.kernels)
        if changed := [name for name, fact in facts.items() if fact != record.facts.get(name)]:
            reason = f"{changed[0]} changed"
        elif any(state.digest(folder / name) != digest for name, digest in record.outputs.items()):
            reason = "the bundle was missing or damaged"
        else:
            return None
    else:
        reason = "new"
    files = ModelFiles.of(job.source)
    return Stale(job, reason, files, _facts(job, files, state), choices)


def _facts(job: Job, files: ModelFiles, state: State) -> dict[str, str | None]:
    model, *data = map(state.digest, files.paths.values())
    options = sorted((key, value) for key, value in job.options.items() if key != "records")
    return {
        "the source": model,
        "the external data": key_of(repr(data)),
        "the options": key_of(job.target, json.dumps(options, default=_describe)),
        "the compiler": compiler_identity(),
        "the CPU": host_identity() if job.target == "host" else None,
    }


def _tuning(choices: Recorded, kernels: Sequence[str]) -> str:
    """Only the job's own kernels count, so that tuning one model does not rebuild the rest."""
    return key_of(
        repr([(tier, key, labels[key]) for tier, labels in choices.items() for key in kernels if key in labels])
    )


def _describe(option: object) -> str:
    if isinstance(option, np.ndarray):
        return f"{option.dtype.str} {option.shape} {hashlib.sha256(option.tobytes()).hexdigest()}"
    return repr(option)
