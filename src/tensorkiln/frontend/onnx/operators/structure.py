"""Constants, shapes as values, and the operators that leave nothing to compute."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.core.dtypes import BOOL, F32, I64, Array, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Shape
from tensorkiln.frontend.onnx.registry import Floats, Ints, Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.analysis.measured import measured_range
from tensorkiln.ops.composites import grids
from tensorkiln.ops.composites.sequence_flow import Carried
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.elementwise import equal


@translates("Constant")
def constant(
    *,
    node: Node,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    forms = (value, sparse_value, value_float, value_floats, value_int, value_ints)
    given = [pair for pair in zip(forms, (None, None, F32, F32, I64, I64), strict=True) if pair[0] is not None]
    if len(given) != 1:
        raise ModelError(f"it must have one value, not {len(given)}")
    data, dtype = given[0]
    return node.graph.constant(np.asarray(data), dtype)


@translates("ConstantOfShape", 9)
def constant_of_shape(shape: Shape, *, node: Node, value: Array | None = None) -> Value:
    return grids.full(node.graph.constant(np.zeros((), np.float32) if value is None else value.reshape(())), shape)


@translates("Range", 11)
def range_(start: Value, limit: Value, delta: Value, *, stash_type: DType = F32) -> Value:
    first, stop = (bound.known_sizes if bound.data is None else bound.data for bound in (start, limit))
    if first is None or stop is None or delta.scalar is None:
        return measured_range(start, limit, delta)
    return grids.arange(start.graph, first.item(), stop.item(), delta.scalar, start.dtype)


@translates("EyeLike", 9)
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return convert(equal(grids.diagonals(x.graph, rows, columns), k), dtype or x.dtype)


@translates("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return x.graph.sizes(x.shape[start:end])


@translates("Size")
def size_of(x: Value) -> Value:
    return x.graph.sizes(x.type.elements)


@translates("Identity")
def identity(x: Carried) -> Carried:
    return x


@translates("Dropout", limits="Inference only.")
def dropout_with_float_mask(x: Value, *, ratio: float = 0.5) -> Sequence[Value]:
    return x, grids.full(x.graph.constant(1, x.dtype), x.shape)


@translates("Dropout", 10)
def dropout_with_attribute(x: Value, *, ratio: float = 0.5) -> Sequence[Value]:
    return dropout(x)


@translates("Dropout", 12)
def dropout(x: Value, ratio: Value | None = None, training_mode: bool = False, *, seed: int = 0) -> Sequence[Value]:
    if training_mode and (ratio is None or ratio.scalar != 0):
        raise UnsupportedError("training mode is not implemented; export the model in evaluation mode")
    return x, grids.full(x.graph.constant(True, BOOL), x.shape)
