"""What commands show: progress on stderr, reports on stdout."""

import json
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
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
    for line in format_table(rows, text_columns):
        print(line)


def format_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> Iterator[str]:
    """Columns after the first `text_columns` hold numbers, and are aligned to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - _width(cell)) for width, cell in zip(widths, row, strict=True)]
        cells = [cell + gaps[i] if i < text_columns else gaps[i] + cell for i, cell in enumerate(row)]
        yield "  ".join(cells).rstrip()


def _width(text: str) -> int:
    """In a terminal's columns."""
    return sum(1 + (unicodedata.east_asian_width(c) in ("W", "F")) for c in text if not unicodedata.combining(c))


def print_wrapped(text: str, prefix: str = "") -> None:
    """Later lines are indented as far as the prefix reaches."""
    width, indent = shutil.get_terminal_size().columns, " " * len(prefix)
    wrapper = textwrap.TextWrapper(width, prefix, indent, break_long_words=False, break_on_hyphens=False)
    print(wrapper.fill(printable(text)))


def fit_names(names: Sequence[str], columns_taken: int) -> str:
    """As many as fit on the rest of the line, and at least one. A name that is too long keeps its end."""
    width = max(shutil.get_terminal_size().columns - columns_taken, 24)
    texts = [*map(printable, names)]
    if len(whole := ", ".join(texts)) <= width:
        return whole
    room = width - len(f" +{len(texts)} more") * (len(texts) > 1)
    count = max(1, sum(length - 2 <= room for length in accumulate(len(text) + 2 for text in texts)))
    shown = ", ".join(texts[:count])
    shown = shown if len(shown) <= room else f"...{shown[3 - room :]}"
    return shown if count == len(texts) else f"{shown} +{len(texts) - count} more"


def printable(text: str) -> str:
    """Names come from model files, and must not be able to drive the terminal."""
    return text if text.isprintable() else repr(text)


def format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def format_count(count: float, unit: str) -> str:
    """Three digits with an SI prefix."""
    for prefix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {prefix}{unit}"
        count /= 1000
    return f"{count:.3g} T{unit}"


def format_bytes(size: int) -> str:
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:.1f} MB"
