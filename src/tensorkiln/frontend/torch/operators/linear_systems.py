"""Determinants, inverses and solutions from `torch.linalg`."""

from collections.abc import Sequence

from tensorkiln.frontend.torch.layouts import formulas
from tensorkiln.frontend.torch.registry import Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import arithmetic, linear_systems
from tensorkiln.ops.composites.grids import diagonals, triangle
from tensorkiln.ops.composites.shaping import squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, reindex

translates("_linalg_det")(lambda x: [linear_systems.determinant(x)])


def _transposed(x: Value) -> Value:
    return move_axis(x, -1, -2)


@translates("_linalg_check_errors")
def require_success(failed_at: Value, function: str, *, is_matrix: bool = True) -> None:
    fault = "is not positive definite" if "cholesky" in function else "is singular"
    succeeded = reduce(Reducer.MIN, ew.equal(failed_at, 0), range(failed_at.rank))
    failed_at.graph.add_check(succeeded, f"a matrix in {function} {fault}")


@translates("_linalg_slogdet")
def sign_and_log_of_determinant(x: Value) -> Sequence[Value]:
    pivots, axes = linear_systems.pivots(x), [x.rank - 2]
    sign = reduce(Reducer.PRODUCT, arithmetic.sign(pivots), axes)
    return squeeze(sign, axes), squeeze(reduce(Reducer.SUM, ew.log(ew.absolute(pivots)), axes), axes)


@translates("linalg_inv_ex")
def invert(x: Value, *, check_errors: bool) -> Sequence[Value]:
    solution = linear_systems.invert(x)
    if check_errors:
        require_success(solution.failed_at, "linalg.inv_ex")
    return solution


def _solved(a: Value, b: Value, left: bool) -> linear_systems.Solution:
    if left:
        return linear_systems.solve(a, b)
    x, failed_at = linear_systems.solve(_transposed(a), _transposed(b))
    return linear_systems.Solution(_transposed(x), failed_at)


@translates("_linalg_solve_ex")
def solve(a: Value, b: Value, *, left: bool, check_errors: bool, node: Node) -> Sequence[Value | None]:
    """`b` holds vectors if it is one, or has the shape of `a` without its last axis."""
    traced_a, traced_b = (formulas(node.example_of(number).shape) for number in (0, 1))
    are_vectors = b.rank == 1 or traced_b == traced_a[:-1]
    x, failed_at = _solved(a, unsqueeze(b, [b.rank]) if are_vectors else b, left)
    # A matrix that was broadcast reports once.
    batch, added = a.shape[:-2], failed_at.rank - (a.rank - 2)
    failed_at = reindex(failed_at, batch, lambda *i: (*[0] * added, *i))
    if check_errors:
        require_success(failed_at, "linalg.solve_ex")
    return squeeze(x, [x.rank - 1]) if are_vectors else x, None, None, failed_at


@translates("linalg_solve_triangular")
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    a = triangle(a, 0, upper)
    if unitriangular:
        a = ew.where(ew.equal(diagonals(a.graph, *a.shape[-2:]), 0), 1, a)
    return _solved(a, b, left).result


@translates("linalg_cholesky_ex")
def cholesky(x: Value, *, upper: bool, check_errors: bool) -> Sequence[Value]:
    factor, failed_at = linear_systems.cholesky(_transposed(x) if upper else x)
    if check_errors:
        require_success(failed_at, "linalg.cholesky_ex")
    return _transposed(factor) if upper else factor, failed_at


@translates("cholesky_solve")
def solve_with_cholesky_factor(b: Value, factor: Value, upper: bool) -> Value:
    lower = triangle(_transposed(factor) if upper else factor, 0, upper=False)
    return linear_systems.solve(_transposed(lower), linear_systems.solve(lower, b).result).result
