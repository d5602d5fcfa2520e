"""Random numbers. They have the distributions of PyTorch's, from another generator."""

import math
from collections.abc import Callable
from functools import partial

import torch

from tensorkiln.core.dtypes import F32, I64, U64, DType
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.frontend.torch.names import origin
from tensorkiln.frontend.torch.registry import TRAINING, Node, Sizes, translates
from tensorkiln.frontend.torch.scalars import Operand, as_value
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import arithmetic, random, transcendental
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import broadcast_shapes, reshape, with_rank
from tensorkiln.ops.primitives.sort import sort_order


def _key(node: Node) -> Value:
    return node.scope.keys.fresh(node.graph)


def _fractions(node: Node, shape: Shape, dtype: DType | None = None) -> Value:
    """Between 0 and 1, in the type that the result is computed in if that is a float."""
    dtype = (dtype or node.result_type).wide
    return random.uniform(node.graph, _key(node), shape, dtype if dtype.is_float else F32)


@translates("rand")
def uniform(shape: Sizes, low: float = 0, high: float = 1, *, node: Node) -> Value:
    fractions = _fractions(node, tuple(shape))
    if node.result_type.is_narrow:
        # Rounding to the nearest would reach 1, which is excluded.
        steps = 2 / torch.finfo(node.source.meta["val"].dtype).eps
        fractions = ew.divide(ew.floor(ew.multiply(fractions, steps)), steps)
    return ew.add(ew.multiply(fractions, high - low), low)


@translates("normal.float_float", "normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Operand, deviation: Operand, shape: Sizes = (), *, node: Node) -> Value:
    mean, deviation = node.promoted(mean), node.promoted(deviation)
    common = broadcast_shapes(node.graph, tuple(shape), mean.shape, deviation.shape)
    return ew.add(ew.multiply(random.normal(node.graph, _key(node), common, mean.dtype), deviation), mean)


@translates("randn")
def standard_normal(shape: Sizes, mean: float = 0, deviation: float = 1, *, node: Node) -> Value:
    return normal(mean, deviation, shape, node=node)


@translates("randint.low")
def integers(low: Operand, high: Operand, shape: Sizes, *, node: Node) -> Value:
    """The count of values may need all 64 bits."""
    low, high = (as_value(node.graph, bound, I64) for bound in (low, high))
    node.graph.add_check(ew.less(low, high), "the range of random integers is empty")
    count = ew.bitcast(ew.subtract(high, low), U64)
    drawn = arithmetic.remainder(random.bits(node.graph, _key(node), tuple(shape)), count)
    return ew.add(ew.bitcast(drawn, I64), low)


translates("randint")(partial(integers, 0))


@translates("randperm")
def permutation(count: Size, *, node: Node) -> Value:
    return sort_order(random.bits(node.graph, _key(node), (count,)), 0)


def _filling(*names: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """For the operators that take only the shape and the type of their first argument."""

    def decorate(draw: Callable[..., Value]) -> Callable[..., Value]:
        translates(*names)(lambda x, *parameters, node: draw(x.shape, *parameters, node=node))
        return draw

    return decorate


_filling("rand_like", "uniform")(uniform)
_filling("randn_like", "normal_functional")(standard_normal)
_filling("randint_like", "randint_like.Tensor", "random.to")(
    lambda shape, high, node: integers(0, high, shape, node=node)
)
_filling("randint_like.low_dtype")(lambda shape, low, high, node: integers(low, high, shape, node=node))


@_filling("bernoulli.p", "bernoulli.Tensor")
def bernoulli(shape: Shape, chance: Operand, *, node: Node) -> Value:
    # PyTorch always decomposes the dropout of whole channels, which would hide that `eval()` was forgotten.
    if "dropout" in origin(node.source):
        raise UnsupportedError(TRAINING)
    fractions = _fractions(node, shape)
    return ew.less(fractions, as_value(node.graph, chance, fractions.dtype))


@_filling("exponential")
def exponential(shape: Shape, rate: float, *, node: Node) -> Value:
    return ew.divide(ew.log(_fractions(node, shape)), -rate)


@_filling("geometric")
def geometric(shape: Shape, chance: float, *, node: Node) -> Value:
    return ew.ceil(exponential(shape, -math.log1p(-chance), node=node))


@_filling("log_normal")
def log_normal(shape: Shape, mean: float, deviation: float, *, node: Node) -> Value:
    return ew.exp(normal(mean, deviation, shape, node=node))


@_filling("cauchy")
def cauchy(shape: Shape, median: float, spread: float, *, node: Node) -> Value:
    angles = ew.multiply(ew.subtract(_fractions(node, shape), 0.5), math.pi)
    return ew.add(ew.multiply(transcendental.tan(angles), spread), median)


@translates("multinomial")
def multinomial(weights: Value, count: Size, replacement: bool, *, node: Node) -> Value:
    rows = with_rank(weights, 2)
    are_valid = reduce(Reducer.MIN, ew.bit_and(ew.less_equal(0, rows), ew.less(rows, math.inf)), [1])
    is_distribution = ew.bit_and(are_valid, reduce(Reducer.MAX, ew.less(0, rows), [1]))
    message = "the weights of a multinomial must be finite, not negative, and not all zero"
    node.graph.add_check(reduce(Reducer.MIN, is_distribution, [0]), message)
    if replacement or count == 1:
        drawn = random.categorical(_key(node), rows, count)
    else:
        # Each class arrives after an exponential time, at the rate of its weight.
        times = ew.negate(ew.log(_fractions(node, rows.shape, rows.dtype)))
        drawn = sort_order(ew.divide(rows, times), 1, count, descending=True)
    return reshape(drawn, (*weights.shape[:-1], count))
