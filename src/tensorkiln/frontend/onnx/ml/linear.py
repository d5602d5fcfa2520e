"""Linear models, and support vector machines, which are linear in the values of their kernels."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.onnx.ml.scores import Classes, Transform, as_rows, best_class, for_both_classes, transformed
from tensorkiln.frontend.onnx.registry import FloatArray, Floats, Ints, Strings, Withheld, translates_ml
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.arithmetic import power
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.composites.support_vectors import coupled_probabilities, pairwise_scores, wins
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import reshape, with_shape

_Kernel: TypeAlias = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
_LEAST_PROBABILITY = 1e-7


def _matrix(numbers: Array | None, rows: int, name: str) -> Array:
    if numbers is None or rows < 1 or not numbers.size or numbers.size % rows:
        raise ModelError(f"{name} must have {rows} rows of one length")
    return numbers.reshape(rows, -1)


def _vector(x: Value, numbers: Floats, length: int, name: str) -> Value:
    if len(numbers) != length:
        raise ModelError(f"{name} must have {length} values, not {len(numbers)}")
    return x.graph.constant(numbers, x.dtype)


def _kernels(x: Value, vectors: Array, kernel: _Kernel = "LINEAR", parameters: Floats = ()) -> Value:
    """`[rows, vectors]`."""
    count, features = vectors.shape
    x = with_shape(x, (x.shape[0], features), f"it needs {features} features, but the input is {x.type}")
    gamma, offset, degree = parameters or (0, 0, 0)
    columns = x.graph.constant(vectors.T)
    if kernel == "RBF":
        # Multiplied out, this would be a matrix product, but would lose the digits of near points far from the origin.
        differences = ew.subtract(unsqueeze(x, [2]), columns)
        distances = reduce(Reducer.SUM, ew.multiply(differences, differences), [1])
        return ew.exp(ew.multiply(reshape(distances, (x.shape[0], count)), -gamma))
    if kernel == "LINEAR":
        return matmul(x, columns)
    products = ew.add(ew.multiply(matmul(x, columns), gamma), offset)
    return power(products, degree) if kernel == "POLY" else ew.tanh(products)


@translates_ml("LinearRegressor")
def linear_regressor(
    x: Value, *, coefficients: FloatArray, intercepts: Floats = (), targets: int = 1, post_transform: Transform = "NONE"
) -> Value:
    scores = _kernels(as_rows(x), _matrix(coefficients, targets, "coefficients"))
    if intercepts:
        scores = ew.add(scores, _vector(scores, intercepts, targets, "intercepts"))
    return transformed(scores, post_transform)


@translates_ml("LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: FloatArray,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: bool = False,
    post_transform: Transform = "NONE",
) -> Sequence[Value | Withheld]:
    classes = Classes(classlabels_ints, classlabels_strings)
    columns = len(intercepts) or classes.count
    if columns != classes.count and (columns, classes.count) != (1, 2):
        raise ModelError(f"{columns} intercepts do not fit {classes.count} classes")
    scores = linear_regressor(x, coefficients=coefficients, intercepts=intercepts, targets=columns)
    if columns > 1:
        return classes.labels(best_class(scores)), transformed(scores, post_transform)
    if classes.count == 1:
        return classes.labels(ew.less(0, scores), as_they_are=True), transformed(scores, post_transform)
    return classes.labels(ew.less(0, scores)), for_both_classes(scores, post_transform, is_probability=True)


@translates_ml("SVMRegressor", "`post_transform` has no effect.")
def svm_regressor(
    x: Value,
    *,
    coefficients: FloatArray,
    rho: Floats,
    n_supports: int = 0,
    support_vectors: FloatArray | None = None,
    kernel_type: _Kernel = "LINEAR",
    kernel_params: Floats = (),
    one_class: bool = False,
    post_transform: Transform = "NONE",
) -> Value:
    if n_supports:
        x = _kernels(as_rows(x), _matrix(support_vectors, n_supports, "support_vectors"), kernel_type, kernel_params)
    scores = linear_regressor(x, coefficients=coefficients, intercepts=rho[:1])
    return ew.where(ew.less(0, scores), x.graph.constant(1, scores.dtype), -1) if one_class else scores


@translates_ml("SVMClassifier", "With `prob_a` it has a loop, and so does not run on a GPU.")
def svm_classifier(
    x: Value,
    *,
    coefficients: FloatArray,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    vectors_per_class: Ints = (),
    support_vectors: FloatArray | None = None,
    kernel_type: _Kernel = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: Transform = "NONE",
) -> Sequence[Value | Withheld]:
    classes = Classes(classlabels_ints, classlabels_strings)
    count, pairs = classes.count, classes.count * (classes.count - 1) // 2
    if not any(vectors_per_class):
        scores = linear_regressor(x, coefficients=coefficients, intercepts=rho[:1] * count, targets=count)
        chosen = best_class(scores)
        if count == 2 and not prob_a:
            highest = reduce(Reducer.MAX, scores, [1])
            is_high = ew.less_equal(0.5, highest) if np.all(coefficients >= 0) else ew.less(0, highest)
            chosen = ew.where(is_high, 1, chosen)
        return classes.labels(chosen), transformed(scores, post_transform)

    vectors, weights = sum(vectors_per_class), _matrix(coefficients, count - 1, "coefficients")
    if len(vectors_per_class) != count or min(vectors_per_class) < 0 or weights.shape[1] != vectors:
        raise ModelError(f"vectors_per_class does not fit {count} classes and {coefficients.size} coefficients")
    kernels = _kernels(as_rows(x), _matrix(support_vectors, vectors, "support_vectors"), kernel_type, kernel_params)
    scores = ew.add(pairwise_scores(kernels, weights, vectors_per_class), _vector(kernels, rho, pairs, "rho"))
    labels = classes.labels(best_class(wins(scores, count)))
    if prob_a:
        slopes, offsets = _vector(scores, prob_a, pairs, "prob_a"), _vector(scores, prob_b, pairs, "prob_b")
        chances = ew.sigmoid(ew.negate(ew.add(ew.multiply(scores, slopes), offsets)))
        scores = coupled_probabilities(clip(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), count)
    elif count == 2:
        return labels, for_both_classes(scores, post_transform, is_probability=post_transform != "NONE")
    return labels, transformed(scores, post_transform)
