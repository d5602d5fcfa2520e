"""The operators that draw random numbers."""

import hashlib
from collections.abc import Callable

from tensorkiln.core.dtypes import F32, I32, U64, DType
from tensorkiln.core.symbolic import Shape
from tensorkiln.frontend.onnx.registry import Node, translates
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites import random
from tensorkiln.ops.primitives.conversions import convert, widened
from tensorkiln.ops.primitives.elementwise import add, cast, less, multiply
from tensorkiln.ops.primitives.reduce import softmax

_LIMITS = "The same numbers on every run, and in every pass of a loop."


def _key(node: Node, seed: float | None) -> Value | int:
    # Nodes without a seed must differ from each other, even inside one function, where they share a name.
    source = (node.graph.origins, len(node.graph.created)) if seed is None else seed
    key = int.from_bytes(hashlib.sha256(ascii(source).encode()).digest()[:8], "little")
    return random.hashed(key, cast(node.graph.adopt(node.run_seed()), U64)) if node.run_seed else key


def _drawn(
    draw: Callable[[Graph, Value | int, Shape, DType], Value],
    node: Node,
    seed: float | None,
    shape: Shape,
    dtype: DType,
    offset: float,
    scale: float,
) -> Value:
    return convert(add(multiply(draw(node.graph, _key(node, seed), shape, dtype.wide), scale), offset), dtype)


@translates("RandomUniform", limits=_LIMITS)
def uniform(
    *, node: Node, shape: Shape, dtype: DType = F32, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return _drawn(random.uniform, node, seed, shape, dtype, low, high - low)


@translates("RandomUniformLike", limits=_LIMITS)
def uniform_like(
    x: Value, *, node: Node, dtype: DType | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return _drawn(random.uniform, node, seed, x.shape, dtype or x.dtype, low, high - low)


@translates("RandomNormal", limits=_LIMITS)
def normal(
    *, node: Node, shape: Shape, dtype: DType = F32, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _drawn(random.normal, node, seed, shape, dtype, mean, scale)


@translates("RandomNormalLike", limits=_LIMITS)
def normal_like(
    x: Value,
    *,
    node: Node,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _drawn(random.normal, node, seed, x.shape, dtype or x.dtype, mean, scale)


@translates("Bernoulli", 15, _LIMITS)
def bernoulli(chances: Value, *, node: Node, dtype: DType | None = None, seed: float | None = None) -> Value:
    draws = random.uniform(chances.graph, _key(node, seed), chances.shape, chances.dtype.wide)
    return convert(less(draws, widened(chances)), dtype or chances.dtype)


@translates("Multinomial", limits=_LIMITS)
def multinomial(
    logits: Value, *, node: Node, dtype: DType = I32, sample_size: int = 1, seed: float | None = None
) -> Value:
    return convert(random.categorical(_key(node, seed), softmax(logits, 1), sample_size), dtype)
