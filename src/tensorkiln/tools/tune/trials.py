"""What the search knows of a model: its kernels, and how one build's times compare with another's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import RunError
from tensorkiln.tools.worker import FatalError

Choices = Mapping[str, str]
"""A candidate's label by group key. The other kernels have their default."""

_STANDARD_ERRORS = 2.0
_SHORTEST_SECONDS = 1e-9


class TrialError(RunError):
    """A build failed, crashed, hung or gave wrong results."""


class DeviceFaultError(TrialError, FatalError):
    """After a kernel's fault, a GPU's driver refuses all further work from that process."""


@dataclass(frozen=True)
class Tunable:
    """A kernel, which stands for all the groups that have its key."""

    key: str
    name: str
    seconds: float
    """Of one run of the default build."""
    default: str
    cycles: Mapping[str, float]
    """The estimate for each candidate, by label."""


@dataclass(frozen=True)
class Ratio:
    """One time over another. Only neighbouring runs are compared, since a machine's speed drifts."""

    median: float
    high: float
    """The true median is very probably no more than this."""

    @classmethod
    def of_pairs(cls, seconds: Array, reference_seconds: Array) -> Self:
        ratios = np.sort(np.maximum(seconds, _SHORTEST_SECONDS) / np.maximum(reference_seconds, _SHORTEST_SECONDS))
        # The number of samples below the true median is binomial, whatever the noise is like.
        rank = math.ceil((len(ratios) + _STANDARD_ERRORS * math.sqrt(len(ratios))) / 2)
        return cls(float(np.median(ratios)), float(ratios[min(rank, len(ratios) - 1)]))

    def is_clear_gain(self, margin: float) -> bool:
        return self.high < 1 and self.median < 1 - margin


@dataclass(frozen=True)
class Comparison:
    """A trial's time over the incumbent's."""

    model: Ratio
    kernels: Mapping[str, Ratio]


class Compare(Protocol):
    def __call__(self, incumbent: Choices, trial: Choices, seconds: float) -> Comparison:
        """Build both and run them in turns for about `seconds`. Raises TrialError."""
