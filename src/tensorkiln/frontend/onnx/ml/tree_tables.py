"""The two ways in which a node's attributes list its trees."""

from typing import TypeAlias

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import FloatArray, IntArray, Strings
from tensorkiln.ops.composites.trees import Branches, Comparison, Trees, Votes

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF")
"""In the order of `Comparison`, which is also that of their codes from opset 5 on."""
_LEAF = _MEMBER = 6
"""The last mode before opset 5, and from then on."""

Ensemble: TypeAlias = tuple[Trees, Votes]


def require_one_length(what: str, *vectors: Array) -> None:
    if len({vector.shape for vector in vectors}) > 1 or vectors[0].ndim != 1:
        raise ModelError(f"the attributes of its {what} must be lists of one length")


def either(floats: Array | None, tensor: Array | None) -> Array:
    """An attribute that has a second form, for float64."""
    return next((each for each in (tensor, floats) if each is not None and each.size), np.empty(0))


def _nan_passes(given: Array | None, count: int) -> Array:
    return np.zeros(count, bool) if given is None or not given.size else given == 1


def read_named_nodes(
    weighted: tuple[Array, Array, Array, Array],
    *,
    nodes_treeids: IntArray,
    nodes_nodeids: IntArray,
    nodes_modes: Strings,
    nodes_featureids: IntArray,
    nodes_truenodeids: IntArray,
    nodes_falsenodeids: IntArray,
    nodes_values: FloatArray | None = None,
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: IntArray | None = None,
    nodes_hitrates: FloatArray | None = None,
    nodes_hitrates_as_tensor: Array | None = None,
) -> Ensemble:
    """Before opset 5, branches and leaves are in one list, each named by two ids. A tree starts with its root.

    `weighted` has the two ids, the target and the weight of each vote.
    """
    if unknown := set(nodes_modes).difference(_MODES):
        raise UnsupportedError(f"the mode {min(unknown)!r} is not implemented")
    modes = np.fromiter(map(_MODES.index, nodes_modes), np.int8)
    thresholds = either(nodes_values, nodes_values_as_tensor)
    tests = nodes_featureids, modes, thresholds, _nan_passes(nodes_missing_value_tracks_true, len(modes))
    require_one_length("nodes", nodes_treeids, nodes_nodeids, nodes_truenodeids, nodes_falsenodeids, *tests)
    require_one_length("weights", *weighted)
    if not modes.size:
        raise ModelError("it has no trees")

    is_branch = modes != _LEAF
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    stride = int(nodes_nodeids.max()) - int(nodes_nodeids.min()) + 1
    keys = nodes_treeids * stride + nodes_nodeids
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    if (keys[1:] == keys[:-1]).any():
        raise ModelError("two nodes of a tree have one id")

    def named(trees: Array, ids: Array) -> Array:
        places = order[np.minimum(np.searchsorted(keys, trees * stride + ids), len(keys) - 1)]
        if (missing := np.flatnonzero((nodes_treeids[places] != trees) | (nodes_nodeids[places] != ids))).size:
            raise ModelError(f"tree {trees[missing[0]]} has no node {ids[missing[0]]}")
        return np.asarray(numbers[places])

    children = (named(nodes_treeids[is_branch], ids[is_branch]) for ids in (nodes_truenodeids, nodes_falsenodeids))
    branches = Branches(*(vector[is_branch] for vector in tests), *children)
    roots = numbers[np.sort(np.unique(nodes_treeids, return_index=True)[1])]
    voters, (targets, weights) = named(*weighted[:2]), weighted[2:]
    at_leaf = voters < 0  # Old converters gave weights to branches too.
    return Trees(roots, branches, int((~is_branch).sum())), Votes(~voters[at_leaf], targets[at_leaf], weights[at_leaf])


def read_numbered_nodes(
    *,
    tree_roots: IntArray,
    nodes_modes: Array,
    nodes_featureids: IntArray,
    nodes_splits: Array,
    nodes_truenodeids: IntArray,
    nodes_trueleafs: IntArray,
    nodes_falsenodeids: IntArray,
    nodes_falseleafs: IntArray,
    leaf_targetids: IntArray,
    leaf_weights: Array,
    nodes_missing_value_tracks_true: IntArray | None = None,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
) -> Ensemble:
    """From opset 5, branches and leaves are listed apart, and each leaf has one vote."""
    tests = nodes_featureids, nodes_modes, nodes_splits, _nan_passes(nodes_missing_value_tracks_true, nodes_modes.size)
    require_one_length("nodes", nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs, *tests)
    require_one_length("leaves", leaf_targetids, leaf_weights)
    if (unknown := np.setdiff1d(nodes_modes, range(_MEMBER + 1))).size:
        raise UnsupportedError(f"the mode {unknown[0]} is not implemented")
    if any((nodes < 0).any() for nodes in (tree_roots, nodes_truenodeids, nodes_falsenodeids)):
        raise ModelError("the number of a node is negative")
    yes = np.where(nodes_trueleafs, ~nodes_truenodeids, nodes_truenodeids)
    no = np.where(nodes_falseleafs, ~nodes_falsenodeids, nodes_falsenodeids)
    trees = Trees(tree_roots, Branches(*tests, yes, no), len(leaf_weights))
    if (nodes_modes == _MEMBER).any():
        trees = Trees(tree_roots, _with_searches(trees.branches, either(None, membership_values)), len(leaf_weights))
    return trees, Votes(np.arange(len(leaf_weights)), leaf_targetids, leaf_weights)


def _with_searches(branches: Branches, members: Array) -> Branches:
    """Each test for membership becomes a binary search, so that a large set adds little to its tree's depth."""
    chosen = np.flatnonzero(branches.comparisons == _MEMBER).tolist()
    sets = np.split(members, np.flatnonzero(np.isnan(members)))
    if len(sets) < len(chosen):
        raise ModelError(f"membership_values must have {len(chosen)} sets")
    added: list[tuple[float, ...]] = []

    def search(number: int, values: Array) -> tuple[float, ...]:
        feature, _, _, nan_passes, yes, no = (vector[number] for vector in branches)
        if len(values) < 2:
            return feature, Comparison.EQUAL, values[0] if len(values) else np.nan, nan_passes, yes, no
        middle = len(values) // 2
        added.extend([search(number, values[:middle]), search(number, values[middle:])])
        last = len(branches.yes) + len(added) - 1
        return feature, Comparison.BELOW, values[middle], nan_passes, last - 1, last

    starts = [search(number, np.unique(own[~np.isnan(own)])) for number, own in zip(chosen, sets, strict=False)]
    columns = []
    for old, new in zip(branches, zip(*starts, *added, strict=True), strict=True):
        column = np.concatenate([old, np.array(new[len(starts) :], old.dtype)])
        column[chosen] = new[: len(starts)]
        columns.append(column)
    return Branches(*columns)
