"""What is to be built, and what became of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

Recorded = Mapping[str, Mapping[str, str]]
"""Tuning records: a candidate's label by tier and then by kernel."""


@dataclass(frozen=True, eq=False)
class Job:
    """One model for one target."""

    name: str
    target: str
    source: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the compiler's `Options`, other than the name and the target."""
    memory_cap: int | None = None

    @property
    def folder(self) -> str:
        """Within the output folder. A colon is not allowed in a file name on Windows, and separates search paths."""
        return f"{re.sub(r'[^A-Za-z0-9_.+-]', '-', self.target)}/{self.name}"


@dataclass(frozen=True)
class BuildFile:
    output: Path
    jobs: Sequence[Job]
    option_files: Sequence[Path] = ()
    """Those that the jobs' options name, such as tuning records."""


class Status(StrEnum):
    BUILT = "built"
    UNCHANGED = "unchanged"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Result:
    job: Job
    status: Status
    reason: str | None = None
    """Why it had to be built."""
    error: str | None = None
    seconds: float = 0.0
    peak_bytes: int = 0
    timings: Mapping[str, float] = field(default_factory=dict)
    worker: str | None = None


class Observer:
    """Is told how a build goes, from any thread. A display overrides these."""

    def notice(self, text: str) -> None:
        """Something that the user should know, such as what the build is waiting for."""

    def working(self, job: Job, phase: str | None) -> None:
        """None means that the job is waiting again."""

    def finished(self, result: Result) -> None:
        """Called once for each job."""
