"""The search: each round tries a new candidate for several kernels at once, and keeps those that win."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.tools.tune.predictor import Predictor
from tensorkiln.tools.tune.trials import Choices, Compare, Ratio, TrialError, Tunable

_MOST_CHANGES = 24
_LEAST_SHARE_OF_BEST_PROSPECT = 0.02
"""A kernel with less to gain than this waits, since each change lengthens the build."""
_MARGIN = 0.015


@dataclass(frozen=True)
class Failure:
    kernel: str
    choice: str
    reason: str


class Search:
    def __init__(self, kernels: Sequence[Tunable], compare: Compare) -> None:
        self._kernels = {kernel.key: kernel for kernel in kernels}
        self._compare, self._predictor = compare, Predictor(kernels)
        self._seconds = {kernel.key: kernel.seconds for kernel in kernels}
        self._untried = {kernel.key: set(kernel.cycles) - {kernel.default} for kernel in kernels}
        self.best: dict[str, str] = {}
        """The choices that differ from the default."""
        self.failures: list[Failure] = []
        self.tried = 0

    def run(self, recorded: Choices, seconds: float) -> Iterator[None]:
        """Yields after each comparison of about `seconds`, so that the caller may stop. Ends when all is tried."""
        if recorded:
            yield from self._try(recorded, seconds, trusted=True)
        while changes := self._propose():
            yield from self._try(changes, seconds, trusted=False)

    def _propose(self) -> Choices:
        prospects = []
        for key, untried in self._untried.items():
            if untried:
                gains = self._predictor.expected_gains(key, self._incumbent(key))
                gain, label = max((gains[label], label) for label in untried)
                prospects.append((gain * self._seconds[key], key, label))
        top = sorted(prospects, reverse=True)[:_MOST_CHANGES]
        return {key: label for saving, key, label in top if saving >= top[0][0] * _LEAST_SHARE_OF_BEST_PROSPECT}

    def _try(self, changes: Choices, seconds: float, trusted: bool) -> Iterator[None]:
        """`trusted` changes won a longer comparison before, so one short one does not overrule them."""
        try:
            comparison = self._compare(self.best, {**self.best, **changes}, seconds)
        except TrialError as error:
            items = list(changes.items())
            if len(items) == 1:
                self._reject(*items[0], str(error))
            yield
            if middle := len(items) // 2:
                yield from self._try(dict(items[:middle]), seconds, trusted)
                yield from self._try(dict(items[middle:]), seconds, trusted)
        else:
            for key, label in changes.items():
                self._learn(key, label, comparison.kernels[key], trusted)
            yield

    def _learn(self, key: str, label: str, ratio: Ratio, trusted: bool) -> None:
        self._cross_off(key, label)
        self._predictor.observe(key, self._incumbent(key), label, ratio.median)
        if trusted or ratio.is_clear_gain(_MARGIN):
            self.best[key] = label
            self._seconds[key] *= ratio.median

    def _reject(self, key: str, label: str, reason: str) -> None:
        self._cross_off(key, label)
        self.failures.append(Failure(key, label, reason))

    def _cross_off(self, key: str, label: str) -> None:
        self._untried[key].remove(label)
        self.tried += 1

    def _incumbent(self, key: str) -> str:
        return self.best.get(key, self._kernels[key].default)
