"""Ensembles of decision trees."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from tensorkiln.core.dtypes import F32, F64, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.onnx.ml.scores import Classes, Transform, as_rows, best_class, for_both_classes, transformed
from tensorkiln.frontend.onnx.ml.tree_tables import either, read_named_nodes, read_numbered_nodes
from tensorkiln.frontend.onnx.registry import (
    FloatArray,
    IntArray,
    Ints,
    Strings,
    Withheld,
    translates_ml,
    with_attributes_of,
)
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.shaping import split
from tensorkiln.ops.composites.trees import Trees, Votes, combine_votes, has_votes
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat

_Aggregate: TypeAlias = Literal["AVERAGE", "SUM", "MIN", "MAX"]
"""In the order of their codes."""


def _features(x: Value) -> Value:
    return as_rows(x, F64 if x.dtype == F64 else F32)


def _aggregated(x: Value, trees: Trees, votes: Votes, targets: int, how: _Aggregate) -> Value:
    """A target that gets no vote has 0."""
    if targets == 1:  # Only a leaf's first vote counts then.
        firsts = np.unique(votes.leaves, return_index=True)[1]
        votes = Votes(*(vector[firsts] for vector in votes))
    reducer = {"MIN": Reducer.MIN, "MAX": Reducer.MAX}.get(how, Reducer.SUM)
    totals = combine_votes(x, trees, votes, targets, reducer)
    if reducer != Reducer.SUM:
        return ew.where(ew.equal(totals, reducer.identity(totals.dtype).value), 0, totals)
    return ew.divide(totals, len(trees.roots)) if how == "AVERAGE" else totals


def _with_base(scores: Value, base: Array) -> Value:
    if base.size and base.shape != scores.shape[1:]:
        raise ModelError(f"base_values must have {scores.shape[1]} values, not {base.size}")
    return ew.add(scores, scores.graph.constant(base, scores.dtype)) if base.size else scores


@translates_ml(
    "TreeEnsemble",
    "`post_transform` 1 is LOGISTIC and 2 is SOFTMAX, where the standard has them the other way round. "
    "A member of a set must be equal, where ONNX Runtime may drop a feature's fraction.",
)
@with_attributes_of(read_numbered_nodes)
def ensemble(
    x: Value,
    *,
    n_targets: int,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
    **nodes: Any,
) -> Value:
    how, transform = get_args(_Aggregate)[aggregate_function], get_args(Transform)[post_transform]
    return transformed(_aggregated(_features(x), *read_numbered_nodes(**nodes), n_targets, how), transform)


@translates_ml("TreeEnsembleRegressor", "Of several targets, one that gets no vote is 0, without its base value.")
@with_attributes_of(read_named_nodes)
def regressor(
    x: Value,
    *,
    n_targets: int,
    target_treeids: IntArray,
    target_nodeids: IntArray,
    target_ids: IntArray,
    target_weights: FloatArray | None = None,
    target_weights_as_tensor: Array | None = None,
    base_values: FloatArray | None = None,
    base_values_as_tensor: Array | None = None,
    aggregate_function: _Aggregate = "SUM",
    post_transform: Transform = "NONE",
    **nodes: Any,
) -> Value:
    x = _features(x)
    weighted = target_treeids, target_nodeids, target_ids, either(target_weights, target_weights_as_tensor)
    (trees, votes), base = read_named_nodes(weighted, **nodes), either(base_values, base_values_as_tensor)
    scores = _with_base(_aggregated(x, trees, votes, n_targets, aggregate_function), base)
    if base.size > 1:
        scores = _if_voted(has_votes(x, trees, votes, n_targets), scores)
    return transformed(ew.cast(scores, F32), post_transform)


@translates_ml("TreeEnsembleClassifier", "Of two classes that both have weights, the label is the position, 0 or 1.")
@with_attributes_of(read_named_nodes)
def classifier(
    x: Value,
    *,
    class_treeids: IntArray,
    class_nodeids: IntArray,
    class_ids: IntArray,
    class_weights: FloatArray | None = None,
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    base_values: FloatArray | None = None,
    base_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
    **nodes: Any,
) -> Sequence[Value | Withheld]:
    x, classes = _features(x), Classes(classlabels_int64s, classlabels_strings)
    weighted = class_treeids, class_nodeids, class_ids, either(class_weights, class_weights_as_tensor)
    (trees, votes), base = read_named_nodes(weighted, **nodes), either(base_values, base_values_as_tensor)
    if classes.count == 2:
        return _two_classes(x, trees, votes, base, classes, post_transform)
    scores = candidates = _with_base(_aggregated(x, trees, votes, classes.count, "SUM"), base)
    if not base.size and not (votes.weights > 0).all():
        # A class without a vote cannot win, even against negative scores.
        candidates = ew.where(has_votes(x, trees, votes, classes.count), scores, -np.inf)
    chosen = ew.less(0, scores) if classes.count == 1 else best_class(candidates)
    return classes.labels(chosen, as_they_are=classes.count == 1), transformed(ew.cast(scores, F32), post_transform)


def _if_voted(has_vote: Value, scores: Value) -> Value:
    return scores if has_vote.data is not None and has_vote.data.all() else ew.where(has_vote, scores, 0)


def _two_classes(
    x: Value, trees: Trees, votes: Votes, base: Array, classes: Classes, transform: Transform
) -> Sequence[Value | Withheld]:
    """Converters give all their weights to class 0, and mean the score of class 1.

    That is a probability if no weight is negative, and else a margin. The rest of this follows ONNX Runtime through
    the cases that the standard leaves open.
    """
    if base.size > 2:
        raise ModelError(f"base_values must have at most 2 values, not {base.size}")
    is_one_sided = len(np.unique(votes.targets)) == 1
    is_probability = is_one_sided and bool((votes.weights >= 0).all())
    own, second = split(combine_votes(x, trees, votes, 2, Reducer.SUM), 1, (1, 1))
    has_first, has_second = split(has_votes(x, trees, votes, 2), 1, (1, 1))
    first = _if_voted(has_first, _with_base(own, base[:1]))

    def scores_of(*columns: Value) -> Value:
        return transformed(ew.cast(concat(columns, 1), F32), transform)

    if base.size == 2:
        second = _with_base(own, base[1:])
        alone = scores_of(first, full(x.graph.constant(0, x.dtype), own.shape))
        paired = scores_of(_if_voted(has_first, ew.negate(second)), second)
    else:
        alone, paired = for_both_classes(ew.cast(first, F32), transform, is_probability), scores_of(first, second)
    is_second = ew.less(0.5 if is_probability else 0, _chosen(has_second, second, first))
    return classes.labels(is_second, as_they_are=not is_one_sided), _chosen(has_second, paired, alone)


def _chosen(condition: Value, yes: Value, no: Value) -> Value:
    """In a converter's model the condition is a constant, and then the other side costs nothing."""
    return ew.where(condition, yes, no) if condition.scalar is None else yes if condition.scalar else no
