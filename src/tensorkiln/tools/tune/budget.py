"""Spends a budget of time on searching, confirming and saving."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.compiler.records import Scope, read_choices, update_choices
from tensorkiln.core.progress import Progress
from tensorkiln.tools.tune.confirm import Confirmed, confirm
from tensorkiln.tools.tune.search import Failure, Search
from tensorkiln.tools.tune.trials import Choices, Compare, Tunable

_LONGEST_STRETCH_SECONDS = 120.0
"""A longer budget confirms and saves this often, so that a kill loses little."""
_TRIAL_SHARE, _CONFIRMING_SHARE = 1 / 60, 1 / 14
"""Of a stretch, the time for which one comparison runs."""
_BRIEF_SECONDS = 1.5


@dataclass(frozen=True)
class Outcome:
    scope: Scope
    kernels: Sequence[Tunable]
    confirmed: Confirmed
    tried: int
    failures: Sequence[Failure]
    interrupted: bool


class Tuner:
    def __init__(
        self,
        kernels: Sequence[Tunable],
        compare: Compare,
        file: Path,
        scope: Scope,
        progress: Progress,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._kernels, self._compare, self._file, self._scope = kernels, compare, file, scope
        self._progress, self._clock = progress, clock
        self._search = Search(kernels, compare)
        on_file = read_choices(file, scope)
        alternatives = {kernel.key: kernel.cycles.keys() - {kernel.default} for kernel in kernels}
        self._saved = Confirmed({key: label for key, label in on_file.items() if label in alternatives.get(key, ())})
        self._round_seconds = 0.0

    def run(self, seconds: float) -> Outcome:
        """Ctrl-C ends the search and confirms briefly. A second one leaves the file as it was last saved."""
        interrupted = False
        try:
            self._spend(seconds)
        except KeyboardInterrupt:
            interrupted = True
            self._wind_up()
        return Outcome(self._scope, self._kernels, self._saved, self._search.tried, self._search.failures, interrupted)

    def _spend(self, seconds: float) -> None:
        if seconds <= 0:
            return
        start, stretches = self._clock(), math.ceil(seconds / _LONGEST_STRETCH_SECONDS)
        stretch = seconds / stretches
        rounds = self._search.run(self._saved.choices, stretch * _TRIAL_SHARE)
        for number in range(1, stretches + 1):
            with self._progress.phase("search"):
                more = self._search_until(rounds, start + stretch * (number - 2 * _CONFIRMING_SHARE), start, seconds)
            with self._progress.phase("confirm"):
                self._confirm_and_save(stretch * _CONFIRMING_SHARE)
            if not more:
                return

    def _search_until(self, rounds: Iterator[None], deadline: float, start: float, seconds: float) -> bool:
        """Whether there is more to try."""
        # Besides the next round there must be time for confirming's two builds, each at most as long as a round.
        while (before := self._clock()) + 3 * self._round_seconds < deadline:
            try:
                next(rounds)
            except StopIteration:
                return False
            took = self._clock() - before
            self._round_seconds = (took + (self._round_seconds or took)) / 2
            self._progress.report("search", math.ceil(self._clock() - start), math.ceil(seconds))
        return True

    def _wind_up(self) -> None:
        if self._search.best.items() <= self._saved.choices.items():
            return
        try:
            with self._progress.phase("confirm (Ctrl-C skips)"):
                self._confirm_and_save(_BRIEF_SECONDS)
        except KeyboardInterrupt:
            return

    def _confirm_and_save(self, seconds: float) -> None:
        failed = {(failure.kernel, failure.choice) for failure in self._search.failures}
        recorded: Choices = dict(self._saved.choices.items() - failed)
        confirmed = confirm(self._compare, {**recorded, **self._search.best}, recorded, seconds)
        update_choices(self._file, self._scope, {**dict.fromkeys(self._saved.choices), **confirmed.choices})
        self._saved = confirmed
