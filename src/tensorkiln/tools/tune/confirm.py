"""Decides what is worth recording. The best of many noisy measurements is partly luck, so it is measured afresh."""

from contextlib import suppress
from dataclasses import dataclass

from tensorkiln.tools.tune.trials import Choices, Compare, Comparison, TrialError

_KERNEL_MARGIN = 0.02
_MODEL_MARGIN = 0.005


@dataclass(frozen=True)
class Confirmed:
    choices: Choices
    comparison: Comparison | None = None
    """With the default build, if these choices have been measured against it."""


def confirm(compare: Compare, winners: Choices, recorded: Choices, seconds: float) -> Confirmed:
    """Compare with the default build twice, for `seconds` each: to sift the kernels, then to judge the whole.

    A new choice has to be clearly faster. One that is `recorded` has been so once, and stays unless it is slower.
    """
    with suppress(TrialError):
        if kept := _sift(compare, winners, recorded, seconds):
            whole = compare({}, kept, seconds)
            if whole.model.median < 1 if kept.items() <= recorded.items() else whole.model.is_clear_gain(_MODEL_MARGIN):
                # A record that stands in for a failed winner has only now been measured.
                return Confirmed({key: label for key, label in kept.items() if whole.kernels[key].median < 1}, whole)
    if recorded and winners != recorded:
        return confirm(compare, recorded, recorded, seconds / 2)
    return Confirmed({})


def _sift(compare: Compare, winners: Choices, recorded: Choices, seconds: float) -> Choices:
    if not winners:
        return {}
    ratios, kept = compare({}, winners, seconds).kernels, {}
    for key, label in winners.items():
        if label == recorded.get(key):
            if ratios[key].median < 1:
                kept[key] = label
        elif ratios[key].is_clear_gain(_KERNEL_MARGIN):
            kept[key] = label
        elif key in recorded:
            kept[key] = recorded[key]
    return kept
