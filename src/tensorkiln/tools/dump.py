"""Writes each intermediate form of a compile to a file."""

import itertools
from collections.abc import Callable
from pathlib import Path

from tensorkiln.core.progress import Progress
from tensorkiln.support.atomic import replacing_file


class Dump(Progress):
    """Numbers the files in the order of the pipeline, and leaves the rest to `display`."""

    def __init__(self, folder: Path, display: Progress) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.seconds = display.seconds
        self._folder, self._display, self._numbers = folder, display, itertools.count()

    def report(self, phase: str, done: int, total: int | None) -> None:
        self._display.report(phase, done, total)

    def artifact(self, name: str, text: Callable[[], str]) -> None:
        with replacing_file(self._folder / f"{next(self._numbers):02}-{name}", sync=False) as file:
            file.write(text().encode())
