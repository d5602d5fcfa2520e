"""What the classifiers and regressors share: their rows of features, the transforms of their scores, and labels."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import F32, I64, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.inputs import quoted
from tensorkiln.frontend.onnx.registry import Ints, Strings, Withheld, translates_ml
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.indexing import pick
from tensorkiln.ops.composites.statistics import position_of
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce, softmax
from tensorkiln.ops.primitives.reindex import reshape, with_rank

Transform: TypeAlias = Literal["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
"""In the order of ONNX Runtime's codes."""


def as_rows(x: Value, dtype: DType = F32) -> Value:
    """A vector is one row."""
    if x.rank not in (1, 2):
        raise ModelError(f"the features must be a vector or a matrix, not {x.type}")
    return ew.cast(with_rank(x, 2), dtype)


def transformed(scores: Value, transform: Transform) -> Value:
    """Scores `[rows, n]`. A single column is changed only by PROBIT."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return ew.sigmoid(scores)
    if transform == "SOFTMAX":
        return softmax(scores, 1)
    powers = ew.exp(ew.subtract(scores, reduce(Reducer.MAX, scores, [1])))
    powers = ew.where(ew.less_equal(ew.absolute(scores), 1e-7), 0, powers)
    return ew.divide(powers, reduce(Reducer.SUM, powers, [1]))


def for_both_classes(score: Value, transform: Transform, is_probability: bool) -> Value:
    """`[rows, 2]`, from the column of the second class. Neither softmax applies."""
    if transform == "PROBIT":
        score, is_probability = _probit(score), False
    if transform == "LOGISTIC":
        return ew.sigmoid(concat([ew.negate(score), score], 1))
    return concat([ew.subtract(1, score) if is_probability else ew.negate(score), score], 1)


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    a, x = 0.147, ew.subtract(ew.multiply(p, 2), 1)
    log = ew.log(ew.multiply(ew.subtract(1, x), ew.add(1, x)))
    middle = ew.add(ew.multiply(log, 0.5), 2 / (math.pi * a))
    square = ew.subtract(ew.sqrt(ew.subtract(ew.multiply(middle, middle), ew.divide(log, a))), middle)
    magnitude = ew.sqrt(ew.multiply(square, 2))
    return ew.where(ew.less(x, 0), ew.negate(magnitude), magnitude)


def best_class(scores: Value) -> Value:
    """A column with the number of each row's first highest score."""
    return position_of(Reducer.MAX, scores, 1)


@dataclass(frozen=True)
class Classes:
    integers: Ints
    strings: Strings

    def __post_init__(self) -> None:
        if not self.integers and not self.strings:
            raise ModelError("it has no class labels")

    @property
    def count(self) -> int:
        return len(self.strings or self.integers)

    def labels(self, numbers: Value, as_they_are: bool = False) -> Value | Withheld:
        """A vector, from a column with the number of each row's class. For two classes, that may be a boolean."""
        if self.strings:
            return Withheld(
                "its labels are strings, which are not implemented; train it on integer labels, "
                f"or take only its scores, whose columns are for {quoted(self.strings)}"
            )
        numbers = ew.cast(reshape(numbers, numbers.shape[:1]), I64)
        is_plain = as_they_are or self.integers == tuple(range(self.count))
        return numbers if is_plain else pick(numbers.graph.constant(np.array(self.integers), I64), [numbers])


@translates_ml("ZipMap", "Gives its scores as they are: a tensor with a column for each label, in place of maps.")
def zip_map(scores: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Value:
    rows, classes = as_rows(scores), Classes(classlabels_int64s, classlabels_strings)
    scores.graph.require_equal(rows.shape[1], classes.count, f"{classes.count} labels do not fit {scores.type}")
    return rows
