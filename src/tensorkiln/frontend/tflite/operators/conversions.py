"""Casts, and conversions to and from quantised and sparse tensors."""

from tensorkiln.core.dtypes import F32, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.tflite.model import COMPLEX
from tensorkiln.frontend.tflite.registry import Node, Operand, on_levels, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import packed_complex
from tensorkiln.ops.composites.arithmetic import shift_left, shift_right
from tensorkiln.ops.composites.quantized.activations import fake_quantize
from tensorkiln.ops.composites.quantized.tensors import Quantized, requantize
from tensorkiln.ops.composites.shaping import unsqueeze, unstack
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import convert


@translates("CAST", moves=True)
def cast(x: Value, *, node: Node) -> Value:
    was_complex, is_complex = (tensor.type_name == COMPLEX for tensor in (node.operator.reads[0], node.result))
    if was_complex == is_complex:
        return convert(x, node.dtype)
    if was_complex:
        return convert(packed_complex.parts(x)[0], node.dtype)
    return packed_complex.joined(convert(x, F32), x.graph.constant(0, F32))


@translates("BITCAST", moves=True)
def bitcast(x: Value, *, node: Node) -> Value:
    """The narrower type has one more axis, for the parts of each wider element."""
    old, new = (DType(f"uint{8 * dtype.bytes}") for dtype in (x.dtype, node.dtype))
    bits = ew.bitcast(x, old)
    if old.bits > new.bits:
        bits = ew.cast(shift_right(unsqueeze(bits, [x.rank]), x.graph.constant(range(0, old.bits, new.bits), old)), new)
    elif old.bits < new.bits:
        bits, *others = (ew.cast(part, new) for part in unstack(bits, x.rank - 1, new.bits // old.bits))
        for number, part in enumerate(others, 1):
            bits = ew.bit_or(bits, shift_left(part, x.graph.constant(number * old.bits, new)))
    return ew.bitcast(bits, node.dtype)


@translates("DENSIFY", moves=True)
def densify(x: Value) -> Value:
    """The reader has done it."""
    return x


@translates("DEQUANTIZE")
def dequantize(x: Value) -> Value:
    """The importer has done it, as for any operator on real numbers."""
    if not x.dtype.is_float:
        raise ModelError("its input has no scale")
    return x


@translates("QUANTIZE")
def quantize_without_scale(x: Value) -> Value:
    raise ModelError("its result has no scale")


@on_levels("QUANTIZE")
def quantize(x: Operand, *, node: Node) -> Value:
    return requantize(x, node.encoding) if isinstance(x, Quantized) else node.encoding.quantized(convert(x, F32))


@translates("FAKE_QUANT")
def fake_quant(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    if not (min < max and 2 <= num_bits <= 16):
        raise ModelError(f"it cannot divide the range from {min} to {max} by {num_bits} bits")
    return fake_quantize(x, min, max, num_bits, narrow_range)
