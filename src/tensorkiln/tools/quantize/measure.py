"""Runs compiled models on the samples, for the ranges of their values and for the errors between them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import Array, dtype_of
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import Progress
from tensorkiln.runtime.model import Model
from tensorkiln.tools.quantize.ranges import Grid, Histogram, Method
from tensorkiln.tools.quantize.samples import Feed, Samples
from tensorkiln.tools.quantize.steps import Step


@dataclass(frozen=True)
class Calibration:
    grids: Mapping[str, Grid]
    means: Mapping[Step, Array]
    """For each layer, the mean of each of its input's channels."""


def counted(samples: Samples, phase: str, progress: Progress) -> Iterator[Feed]:
    for done, feed in enumerate(samples, 1):
        yield feed
        progress.report(phase, done, len(samples))


def calibrate(
    model: Model, feeds: Iterator[Feed], names: Sequence[str], layers: Sequence[Step], method: Method
) -> Calibration:
    """The model's outputs must hold the named values, and those the inputs of the layers."""
    histograms = {name: Histogram() for name in names}
    sums: dict[Step, Array] = defaultdict(lambda: np.zeros(()))
    counts: dict[Step, int] = defaultdict(int)
    for run, feed in enumerate(feeds, 1):
        values = model.run(feed)
        for name, histogram in histograms.items():
            if not np.isfinite(values[name]).all():
                raise InputError(f"the float model's value {name!r} holds NaN or infinity in calibration run {run}")
            histogram.add(values[name])
        for step in layers:
            assert step.layer
            channels_first = np.moveaxis(values[step.operands[0]], step.layer.input_axis, 0)
            sums[step] = sums[step] + channels_first.sum(tuple(range(1, channels_first.ndim)), np.float64)
            counts[step] += channels_first[0].size
    grids = {name: histogram.grid(method) for name, histogram in histograms.items()}
    return Calibration(grids, {step: sums[step] / max(counts[step], 1) for step in layers})


class Error:
    """The root of the summed squares of a value's errors, as a share of the same for the value.

    For integers and booleans it is the share of elements that differ.
    """

    def __init__(self) -> None:
        self._noise = self._signal = 0.0
        self._is_float = True

    def add(self, got: Array, expected: Array) -> None:
        self._is_float = dtype_of(expected).is_float
        if not self._is_float:
            self._signal += max(got.size, expected.size)
            self._noise += (
                np.count_nonzero(got != expected) if got.shape == expected.shape else max(got.size, expected.size)
            )
            return
        # Nothing is to be learnt where the float model has no number, and no number in place of one is all error.
        known = np.isfinite(expected)
        signal = _energy(np.where(known, expected, 0))
        self._signal += signal
        if got.shape != expected.shape:
            self._noise += signal
            return
        with np.errstate(invalid="ignore"):
            errors = np.subtract(np.where(np.isfinite(got), got, 0), expected, dtype=np.float64)
        self._noise += _energy(np.where(known, errors, 0))

    @property
    def share(self) -> float:
        ratio = self._noise / self._signal if self._signal else float(self._noise > 0)
        return math.sqrt(ratio) if self._is_float else ratio


def _energy(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def errors_between(model: Model, reference: Model, feeds: Iterator[Feed]) -> dict[str, float]:
    """For each output of `model`."""
    errors = {tensor.name: Error() for tensor in model.outputs}
    for feed in feeds:
        got, expected = model.run(feed), reference.run(feed)
        for name, error in errors.items():
            error.add(got[name], expected[name])
    return {name: error.share for name, error in errors.items()}
