"""Elementwise operators with several operands."""

import math
from collections.abc import Callable
from functools import reduce

from tensorkiln.core.dtypes import I16
from tensorkiln.frontend.tflite.operators.activations import activated, clamped
from tensorkiln.frontend.tflite.registry import Node, Operand, levels, on_levels, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import arithmetic
from tensorkiln.ops.composites.quantized import arithmetic as quantized
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.primitives import elementwise as ew


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return ew.floor(ew.divide(a, b))
    return ew.divide(ew.subtract(a, arithmetic.modulo(a, b)), b)


def _squared_difference(a: Value, b: Value) -> Value:
    difference = ew.subtract(a, b)
    return ew.multiply(difference, difference)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": ew.add,
    "ATAN2": ew.atan2,
    "BITWISE_XOR": ew.bit_xor,
    "DIV": ew.divide,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": arithmetic.modulo,
    "LOGICAL_AND": ew.bit_and,
    "LOGICAL_OR": ew.bit_or,
    "MAXIMUM": ew.maximum,
    "MINIMUM": ew.minimum,
    "MUL": ew.multiply,
    "POW": arithmetic.power,
    "RIGHT_SHIFT": lambda a, b: arithmetic.shift_right(a, ew.maximum(b, 0)),
    "SQUARED_DIFFERENCE": _squared_difference,
    "SUB": ew.subtract,
}
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQUAL": ew.equal,
    "GREATER": lambda a, b: ew.less(b, a),
    "GREATER_EQUAL": lambda a, b: ew.less_equal(b, a),
    "LESS": ew.less,
    "LESS_EQUAL": ew.less_equal,
    "NOT_EQUAL": lambda a, b: ew.bit_not(ew.equal(a, b)),
}


@translates(*_BINARY, *_COMPARISONS)
def binary(a: Value, b: Value, *, node: Node, fused_activation_function: str = "NONE") -> Value:
    return activated((_BINARY | _COMPARISONS)[node.operator.kind](a, b), fused_activation_function)


@on_levels("ADD", "SUB")
def add_levels(a: Quantized, b: Quantized, *, node: Node, pot_scale_int16: bool = False) -> Value:
    combine, out = ew.add if node.operator.kind == "ADD" else ew.subtract, clamped(node)
    powers = [math.log2(scale) for scale in (a.scale, b.scale, out.scale)]
    if out.dtype == I16 and pot_scale_int16 and all(abs(power - round(power)) < 1e-3 for power in powers):
        return quantized.add_by_shifts(a, b, out, combine)
    return quantized.add(a, b, out, combine)


@on_levels("MUL")
def multiply_levels(a: Quantized, b: Quantized, *, node: Node) -> Value:
    return quantized.multiply(a, b, clamped(node))


@on_levels("DIV")
def divide_levels(a: Quantized, b: Quantized, *, node: Node) -> Value:
    return quantized.divide(a, b, clamped(node))


@on_levels("SQUARED_DIFFERENCE")
def squared_difference_levels(a: Quantized, b: Quantized, *, node: Node) -> Value:
    return quantized.squared_difference(a, b, node.encoding)


@on_levels("MAXIMUM", "MINIMUM")
def extreme_levels(a: Value, b: Value, *, node: Node) -> Value:
    """The converter gives all three tensors one encoding."""
    return binary(a, b, node=node)


@on_levels(*_COMPARISONS)
def compare_levels(a: Operand, b: Operand, *, node: Node) -> Value:
    if isinstance(a, Quantized) and isinstance(b, Quantized) and a.levels.dtype.bytes == 1:
        return binary(*quantized.comparable(a, b), node=node)
    return binary(levels(a), levels(b), node=node)


@translates("ADD_N")
def add_all(*terms: Value) -> Value:
    return reduce(ew.add, terms)


@translates("LOGICAL_NOT")
def logical_not(x: Value) -> Value:
    return ew.bit_not(x)
