"""What commands show: progress on stderr, reports on stdout."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensorkiln.core.progress import Progress

if TYPE_CHECKING:
    import rich.progress


class _Lines(Progress):
    """For logs: a line as each phase first starts."""

    def report(self, phase: str, done: int, total: int | None) -> None:
        if done == 0 and total is None and phase not in self.seconds:
            print(f"{phase}...", file=sys.stderr)


class _Bar(Progress):
    def __init__(self, bar: "rich.progress.Progress") -> None:
        super().__init__()
        self._bar, self._task = bar, bar.add_task("starting", total=None)

    def report(self, phase: str, done: int, total: int | None) -> None:
        if total is None:
            # A task cannot go back to having no total.
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(phase, total=None)
        else:
            self._bar.update(self._task, description=phase, completed=done, total=total)


@contextmanager
def show_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich import console, progress

    columns = (progress.SpinnerColumn(), progress.TextColumn("{task.description:24}"), progress.BarColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        yield _Bar(bar)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """Columns after the first `text_columns` hold numbers, and are aligned to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        print("  ".join(cells).rstrip())


def printable(text: str) -> str:
    """Names come from model files, and must not be able to drive the terminal."""
    return text if text.isprintable() else repr(text)


def format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def format_bytes(size: int) -> str:
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:.1f} MB"
