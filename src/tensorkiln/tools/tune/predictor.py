"""Predicts a candidate's time: the analytic estimate, corrected by what the measurements have shown.

The correction to the log of the time is linear in the tokens of the label. It has two layers, each a Bayesian ridge
regression: one that all the kernels of a family share, and one that fits what is left for each kernel.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.tools.tune.trials import Tunable

_SHARED_DEVIATION, _OWN_DEVIATION = 0.05, 0.04
"""Of one token's effect, before any measurement."""
_NOISE = 0.06
"""Of a measurement, with whatever a linear model cannot express."""
_LARGEST_SURPRISE = 0.7
"""A candidate that spills registers is many times slower, and would otherwise condemn every token that it has."""


class Predictor:
    def __init__(self, kernels: Sequence[Tunable]) -> None:
        columns: dict[str, int] = {}
        self._spaces = {kernel.key: _Space(kernel, columns) for kernel in kernels}
        self._precision = np.eye(len(columns)) / _SHARED_DEVIATION**2
        self._evidence = np.zeros(len(columns))
        self._covariance: Array | None = None

    def observe(self, key: str, incumbent: str, trial: str, ratio: float) -> None:
        space = self._spaces[key]
        old, new = space.labels.index(incumbent), space.labels.index(trial)
        change = space.features[new] - space.features[old]
        surprise = math.log(ratio) - (space.log_cycles[new] - space.log_cycles[old])
        surprise = min(max(surprise, -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
        space.changes, space.surprises = np.vstack([space.changes, change]), np.append(space.surprises, surprise)
        self._precision[np.ix_(space.columns, space.columns)] += np.outer(change, change) / _NOISE**2
        self._evidence[space.columns] += change * surprise / _NOISE**2
        self._covariance = None

    def expected_gains(self, key: str, incumbent: str) -> dict[str, float]:
        """By label, the share of the incumbent's time that trying it should save. Doubt counts in its favour."""
        if self._covariance is None:
            self._covariance = np.linalg.inv(self._precision)
        space = self._spaces[key]
        weights = self._covariance[space.columns] @ self._evidence
        own = np.linalg.inv(np.eye(len(weights)) / _OWN_DEVIATION**2 + space.changes.T @ space.changes / _NOISE**2)
        weights += own @ space.changes.T @ (space.surprises - space.changes @ weights) / _NOISE**2
        covariance = self._covariance[np.ix_(space.columns, space.columns)] + own

        old = space.labels.index(incumbent)
        changes = space.features - space.features[old]
        means = space.log_cycles - space.log_cycles[old] + changes @ weights
        deviations = np.sqrt(((changes @ covariance) * changes).sum(axis=1) + _NOISE**2)
        # The mean of max(-x, 0) for a logistic x, which has a closed form where a normal one would need erf.
        scales = deviations * math.sqrt(3) / math.pi
        gains = -np.expm1(-scales * np.logaddexp(0, -means / scales))
        return dict(zip(space.labels, gains.tolist(), strict=True))


class _Space:
    """One kernel's candidates as rows of features, and its measurements. Adds its new tokens to `columns`."""

    def __init__(self, kernel: Tunable, columns: dict[str, int]) -> None:
        self.labels = list(kernel.cycles)
        self.log_cycles = np.log(np.maximum(list(kernel.cycles.values()), 1e-9))
        rows = [_tokens(label) for label in self.labels]
        tokens = sorted(set[str]().union(*rows))
        self.columns = [columns.setdefault(token, len(columns)) for token in tokens]
        self.features = np.array([[token in row for token in tokens] for row in rows], float)
        self.changes: Array = np.zeros((0, len(tokens)))
        self.surprises: Array = np.zeros(0)


def _tokens(label: str) -> set[str]:
    family, *settings = label.split()
    return {family, *(f"{family} {setting}" for setting in settings)}
