"""Shows on stderr how a build is going."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich import console, progress

from tensorkiln.cli.display import format_bytes, format_seconds
from tensorkiln.tools.build.jobs import Job, Observer, Result, Status


class _Lines(Observer):
    """For logs: a line as each job starts, and one as it ends."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0

    def notice(self, text: str) -> None:
        sys.stderr.write(f"{text}\n")

    def working(self, job: Job, phase: str | None) -> None:
        if phase == "start":
            self.notice(f"{job.folder}...")

    def finished(self, result: Result) -> None:
        self._done += 1
        cost = f" in {format_seconds(result.seconds)}, {format_bytes(result.peak_bytes)}" * bool(result.peak_bytes)
        if result.status is not Status.UNCHANGED:
            self.notice(f"[{self._done}/{self._total}] {result.job.folder} {result.status}{cost}")


class _Table(_Lines):
    """For terminals: a row for each running job, under a bar for them all."""

    def __init__(self, total: int, table: progress.Progress) -> None:
        super().__init__(total)
        self._table, self._whole = table, table.add_task("jobs", total=total, phase=f"0/{total}")
        self._rows: dict[Job, progress.TaskID] = {}
        self._lock = threading.Lock()

    def notice(self, text: str) -> None:
        self._table.console.out(text, highlight=False)

    def working(self, job: Job, phase: str | None) -> None:
        with self._lock:
            if phase is None:
                if job in self._rows:
                    self._table.remove_task(self._rows.pop(job))
            elif job in self._rows:
                self._table.update(self._rows[job], phase=phase)
            else:
                self._rows[job] = self._table.add_task(job.folder, total=None, phase=phase)

    def finished(self, result: Result) -> None:
        self.working(result.job, None)
        super().finished(result)
        self._table.update(self._whole, completed=self._done, phase=f"{self._done}/{self._total}")


@contextmanager
def show_build(total: int) -> Iterator[Observer]:
    if not sys.stderr.isatty():
        yield _Lines(total)
        return
    name, phase = (progress.TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[phase]}"))
    columns = (progress.SpinnerColumn(), name, progress.BarColumn(20), progress.TimeElapsedColumn(), phase)
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as table:
        yield _Table(total, table)
