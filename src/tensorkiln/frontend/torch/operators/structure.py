"""New tensors, conversions, sizes, assertions, and the operators that leave nothing to compute."""

from functools import partial

from tensorkiln.core.dtypes import BOOL, F64, I64
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Size
from tensorkiln.frontend.torch.registry import Node, Sizes, axis_of, translates
from tensorkiln.frontend.torch.scalars import Operand, as_value, require
from tensorkiln.graph.graph import Value
from tensorkiln.ops.analysis.measured import measured_range
from tensorkiln.ops.composites import grids
from tensorkiln.ops.composites.narrow import Narrow
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.reindex import broadcast_to, reshape

sees_types = partial(translates, narrow=Narrow.SEEN)

sees_types("alias", "clone", "detach", "lift_fresh_copy")(lambda x: x)
sees_types("prims::copy_strided")(lambda x, strides: x)
sees_types("sym_size.int")(lambda x, dim: x.shape[axis_of(x, dim)])
sees_types("sym_numel")(lambda x: x.type.elements)


@sees_types("_to_copy")
def to_type(x: Value, *, node: Node) -> Value:
    return convert(x, node.result_type)


@sees_types("copy")
def overwrite(x: Value, source: Operand, non_blocking: bool) -> Value:
    new = as_value(x.graph, source, x.dtype)
    return broadcast_to(reshape(new, new.shape[max(new.rank - x.rank, 0) :]), x.shape)


@sees_types("view.dtype")
def reinterpret(x: Value, dtype: object, *, node: Node) -> Value:
    if x.dtype.bits != node.result_type.bits:
        raise UnsupportedError("a view as a type of another width is not implemented")
    return ew.bitcast(x, node.result_type)


@sees_types("full", "empty.memory_format")
def full(shape: Sizes, fill: Operand = 0, *, node: Node) -> Value:
    return grids.full(as_value(node.graph, fill, node.result_type), tuple(shape))


@sees_types("empty_strided", "empty_permuted")
def empty(shape: Sizes, strides_or_order: Sizes, *, node: Node) -> Value:
    return full(shape, node=node)


@sees_types("full_like", "fill.Scalar", "fill.Tensor", "empty_like")
def full_like(x: Value, fill: Operand = 0, *, node: Node) -> Value:
    return full(x.shape, fill, node=node)


@sees_types("scalar_tensor")
def scalar_tensor(number: Operand, *, node: Node) -> Value:
    return full((), number, node=node)


@translates("arange.start_step")
def arange(start: Operand, stop: Operand, step: Operand, *, node: Node) -> Value:
    graph = node.graph
    if isinstance(start, Size) and isinstance(stop, Size) and isinstance(step, int):
        return grids.arange(graph, start, stop, step, I64)
    is_real = any(x.dtype.is_float if isinstance(x, Value) else isinstance(x, float) for x in (start, stop, step))
    return measured_range(*(as_value(graph, x, F64 if is_real else I64) for x in (start, stop, step)))


@translates("_local_scalar_dense", "item")
def item(x: Value) -> Operand:
    number = ew.cast(reshape(x, ()), F64 if x.dtype.is_float else BOOL if x.dtype == BOOL else I64)
    return number if number.scalar is None else number.scalar


@translates("_assert_scalar", "_assert_async", "_assert_async.msg")
def check(condition: Operand, message: str = "an assertion in the program failed", *, node: Node) -> None:
    require(node.graph, condition, message)
