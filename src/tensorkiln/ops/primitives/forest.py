"""Ensembles of decision trees, as tables that a kernel walks. Its code does not grow with the trees."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import I32, U32, Array, dtype_of
from tensorkiln.core.symbolic import Shape, Size, index, product
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, axes_of, compute
from tensorkiln.kernel.expr import Expr, Index, lookup, select
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.primitives.reduce import UFUNCS
from tensorkiln.ops.primitives.stepwise import Stepwise

FEATURE, THRESHOLD, YES, NO = range(4)
"""The columns of the table of nodes."""


@dataclass(frozen=True)
class Forest(Stepwise):
    """For each row and each group of trees, the leaves that the row reaches, combined in the order of the trees.

    It takes features `[rows, n]`; nodes `[m, 4]`; each tree's root and its depth, both `[groups, trees]`; and leaves
    `[k, width]`. It gives `[rows, groups, width]`. The first `k` nodes are the leaves, and lead to themselves.

    A branch goes to `YES` if its feature is at most its threshold, so a NaN goes to `NO`. The table holds integers as
    wide as the features, with a threshold as its bits, so that a step reads one cache line.
    """

    reducer: Reducer
    depth: int
    """That of the deepest tree."""

    def __str__(self) -> str:
        return f"forest_{self.reducer.value}<depth={self.depth}>"

    def infer(self, *operands: TensorType) -> TensorType:
        x, _, roots, _, leaves = operands
        return TensorType(leaves.dtype, (x.shape[0], roots.shape[0], leaves.shape[1]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, table, roots, depths, leaves = operands
        rows, shape = np.arange(len(x))[:, None], (len(x), len(roots))
        totals = np.full((*shape, leaves.shape[1]), self.reducer.identity(dtype_of(leaves)).value, leaves.dtype)
        for first, depth in zip(roots.T, depths.max(0), strict=True):
            node = np.broadcast_to(first, shape)
            for _ in range(depth):
                entry = table[node]
                passes = x[rows, entry[..., FEATURE]] <= entry[..., THRESHOLD].view(x.dtype)
                node = np.where(passes, entry[..., YES], entry[..., NO])
            totals = UFUNCS[self.reducer](totals, leaves[node])
        return totals

    def operations(self, *shapes: Shape) -> Size:
        """At most: a shallower tree takes fewer steps."""
        x, _, roots, _, leaves = shapes
        return x[0] * product(roots) * (self.depth + leaves[1])

    def algorithm(self, *operands: Tensor, across_trees: bool = False) -> Stage:
        """Each step is made for all the rows in one tree, or else `across_trees` for one row.

        The walks that go together take as many steps as the longest may, and wait at their leaves. So no jump depends
        on the data.
        """
        x, table, roots, depths, leaves = operands
        (groups, trees), rows = roots.shape, x.shape[0]
        nodes = compute("nodes", (groups, trees, rows), lambda group, tree, _: roots[group, tree])
        group, tree, step, row = axes_of({"group": groups, "tree": trees, "step": self.depth, "row": rows})

        def child(node: Size) -> Expr:
            # An unsigned index needs no lower clamp, which the C compiler would turn into a jump.
            feature = lookup("feature", table[node, FEATURE].cast(U32), x.shape[1], lambda column: x[row, column])
            passes = feature <= table[node, THRESHOLD].bitcast(x.dtype)
            return select(passes, table[node, YES], table[node, NO]).cast(U32)

        def next_node(node: Expr) -> Expr:
            return lookup("node", node, table.shape[0], child)

        walk = group, tree, row
        if across_trees:
            add_update(nodes, (group, row, step, tree), walk, next_node, walk)
        else:
            has_step = Index(step).cast(I32) < depths[group, tree]
            add_update(nodes, (group, tree, step, row), walk, next_node, walk, {step: has_step})

        def total(row: Size, group: Size, column: Size) -> Reduction:
            tree = index("tree", trees)
            vote = lookup("leaf", nodes[group, tree, row], leaves.shape[0], lambda leaf: leaves[leaf, column])
            return Reduction(self.reducer, (tree,), vote)

        return compute("votes", (rows, groups, leaves.shape[1]), total)
