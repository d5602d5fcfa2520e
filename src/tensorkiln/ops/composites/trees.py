"""Ensembles of decision trees, brought to the one kind of test and the tables that `Forest` takes.

A forest may have millions of nodes, so all of this works on arrays of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import I32, U32, Array, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.forest import FEATURE, NO, THRESHOLD, YES, Forest
from tensorkiln.ops.primitives.reduce import UFUNCS
from tensorkiln.ops.primitives.reindex import reshape


class Comparison(IntEnum):
    """Of a feature with a threshold."""

    AT_MOST = 0
    BELOW = 1
    AT_LEAST = 2
    ABOVE = 3
    EQUAL = 4
    UNEQUAL = 5


class Branches(NamedTuple):
    """Vectors with an element for each branch. A node is the number of a branch, or `~number` for a leaf."""

    features: Array
    comparisons: Array
    thresholds: Array
    nan_passes: Array
    """A NaN passes `UNEQUAL` in any case."""
    yes: Array
    no: Array


class Votes(NamedTuple):
    """Vectors with an element for each vote, which is a weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True)
class Trees:
    roots: Array
    branches: Branches
    leaf_count: int

    def __post_init__(self) -> None:
        if not self.roots.size:
            raise ModelError("it has no trees")
        for nodes in (self.roots, self.branches.yes, self.branches.no):
            if ((nodes < -self.leaf_count) | (nodes >= len(self.branches.yes))).any():
                raise ModelError("a tree leads to a node that does not exist")
        if (self.branches.features < 0).any():
            raise ModelError("the number of a feature is negative")

    @cached_property
    def _levels(self) -> list[Array]:
        """The branches in batches, each after all that lead to it. Branches may share a child."""
        children = np.stack([self.branches.yes, self.branches.no], 1)
        waiting = np.bincount(children[children >= 0], minlength=len(children))
        levels = [np.flatnonzero(waiting == 0)]
        while (below := children[levels[-1]]).size:
            reached, counts = np.unique(below[below >= 0], return_counts=True)
            waiting[reached] -= counts
            levels.append(reached[waiting[reached] == 0])
        if waiting.any():
            raise ModelError("a tree has a cycle")
        return levels

    def fold(self, at_leaves: Array, combine: Callable[[Array, Array], Array]) -> Array:
        """A value for each tree, where that of a branch is made from those of its children."""
        # With the leaves last and in reverse, a node is its own index.
        values = np.zeros((len(self.branches.yes) + self.leaf_count, *at_leaves.shape[1:]), at_leaves.dtype)
        values[len(self.branches.yes) :] = at_leaves[::-1]
        for level in reversed(self._levels):
            values[level] = combine(values[self.branches.yes[level]], values[self.branches.no[level]])
        return np.asarray(values[self.roots])


def combine_votes(x: Value, trees: Trees, votes: Votes, targets: int, reducer: Reducer) -> Value:
    """`[rows, targets]`, from float features `[rows, n]`. A target that gets no vote has the reducer's identity."""
    if targets < 1 or ((votes.targets < 0) | (votes.targets >= targets)).any():
        raise ModelError(f"a leaf has a weight for a target or class that is not among its {targets}")
    graph, roots = x.graph, _roots_by_target(trees, votes, targets)
    width = targets // len(roots)
    # One more leaf, which has no votes, stands for the trees that a group lacks.
    leaves = np.full((trees.leaf_count + 1, width), reducer.identity(x.dtype).value, x.dtype.numpy)
    UFUNCS[reducer].at(leaves, (votes.leaves, votes.targets % width), votes.weights.astype(leaves.dtype))

    if (trees.branches.comparisons >= Comparison.EQUAL).any():
        trees = Trees(trees.roots, _without_equality(trees.branches), trees.leaf_count)
    depths = trees.fold(np.zeros(trees.leaf_count, np.int64), lambda yes, no: np.maximum(yes, no) + 1)
    totals = graph.add(
        Forest(reducer, max(int(depths.max()), 1)),
        *_features_and_table(x, trees.branches, len(leaves)),
        graph.constant(_renumbered(np.append(trees.roots, ~trees.leaf_count), len(leaves))[roots], U32),
        graph.constant(np.append(depths, 0)[roots], I32),
        graph.constant(leaves),
    )
    return reshape(totals, (x.shape[0], targets))


def has_votes(x: Value, trees: Trees, votes: Votes, targets: int) -> Value:
    """Whether each target gets a vote: `[rows, targets]`, or `[1, targets]` if that does not depend on the features."""
    at_leaves = np.zeros((trees.leaf_count, targets), bool)
    at_leaves[votes.leaves, votes.targets] = True
    is_certain = trees.fold(at_leaves, np.logical_and).any(0)
    if (is_certain == at_leaves.any(0)).all():
        return x.graph.constant(np.reshape(is_certain, (1, targets)))
    counts = combine_votes(x, trees, votes._replace(weights=np.ones_like(votes.weights)), targets, Reducer.SUM)
    return ew.less(0, counts)


def _roots_by_target(trees: Trees, votes: Votes, targets: int) -> Array:
    """The numbers of the trees, as `[groups, trees]`, with -1 where a group has fewer than the others.

    Boosting gives each tree a single target. Then each target is a group, and a leaf needs only one weight.
    """
    lowest, highest = np.full(trees.leaf_count, targets - 1), np.zeros(trees.leaf_count, np.int64)
    np.minimum.at(lowest, votes.leaves, votes.targets)
    np.maximum.at(highest, votes.leaves, votes.targets)
    own = trees.fold(lowest, np.minimum)
    if (own < trees.fold(highest, np.maximum)).any():
        return np.arange(len(own))[None]
    counts, order = np.bincount(own, minlength=targets), np.argsort(own, kind="stable")
    numbers = np.full((targets, counts.max()), -1)
    numbers[np.arange(counts.max()) < counts[:, None]] = order
    return numbers


def _without_equality(branches: Branches) -> Branches:
    """A feature equals a threshold if it is at most that, and then also at least that."""
    (chosen,) = np.nonzero(branches.comparisons >= Comparison.EQUAL)
    features, comparisons, thresholds, nan_passes, yes, no = (vector[chosen] for vector in branches)
    is_unequal = comparisons == Comparison.UNEQUAL
    same, different, nan_passes = np.where(is_unequal, no, yes), np.where(is_unequal, yes, no), nan_passes & ~is_unequal
    second = Branches(features, np.full_like(comparisons, Comparison.AT_LEAST), thresholds, nan_passes, same, different)
    result = Branches(*map(np.concatenate, zip(branches, second, strict=True)))
    result.comparisons[chosen], result.nan_passes[chosen] = Comparison.AT_MOST, nan_passes
    result.yes[chosen], result.no[chosen] = len(branches.yes) + np.arange(len(chosen)), different
    return result


def _features_and_table(x: Value, branches: Branches, leaves: int) -> tuple[Value, Value]:
    """Every branch becomes `column <= limit`, where a column is a feature or its negation.

    A NaN fails that. So a branch that it must pass tests the opposite, and swaps its children: `x <= t` is `not x > t`.
    """
    needed = int(branches.features.max(initial=0)) + 1
    x.graph.require(x.shape[1] - needed, f"the trees need {needed} features, but the input is {x.type}")
    swaps = branches.nan_passes
    is_negated = np.isin(branches.comparisons, (Comparison.AT_LEAST, Comparison.ABOVE)) ^ swaps
    is_strict = np.isin(branches.comparisons, (Comparison.BELOW, Comparison.ABOVE)) ^ swaps
    limits = _greatest_within(np.where(is_negated, -branches.thresholds, branches.thresholds), is_strict, x.dtype)
    # No number passes a threshold of NaN, so every number passes the opposite test.
    limits[swaps & np.isnan(branches.thresholds)] = np.inf

    used, columns = np.unique(2 * branches.features + is_negated if len(limits) else [0], return_inverse=True)
    features = take(x, x.graph.constant(used // 2), 1)
    if is_negated.any():
        features = ew.multiply(features, x.graph.constant(1 - 2 * (used % 2), x.dtype))
    table = np.zeros((leaves + len(limits), 4), f"int{x.dtype.bits}")
    table[:leaves, YES] = table[:leaves, NO] = np.arange(leaves)
    table[leaves:, FEATURE], table[leaves:, THRESHOLD] = columns, limits.view(table.dtype)
    table[leaves:, YES] = _renumbered(np.where(swaps, branches.no, branches.yes), leaves)
    table[leaves:, NO] = _renumbered(np.where(swaps, branches.yes, branches.no), leaves)
    return features, x.graph.constant(table)


def _renumbered(nodes: Array, leaves: int) -> Array:
    return np.where(nodes < 0, ~nodes, nodes + leaves)


def _greatest_within(bounds: Array, is_strict: Array, dtype: DType) -> Array:
    """The greatest number of the type that is at most each bound, or strictly below it. NaN if there is none."""
    with np.errstate(over="ignore"):
        nearest = bounds.astype(dtype.numpy)
        is_outside = np.where(is_strict, nearest >= bounds, nearest > bounds)
        limits = np.where(is_outside, np.nextafter(nearest, dtype.numpy.type(-np.inf)), nearest)
    limits[is_strict & (bounds == -np.inf)] = np.nan
    return limits
