"""A program's inputs, held to all that PyTorch assumed of their sizes while it traced."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch.utils._sympy.value_ranges import ValueRanges

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size, Symbol, symbol, typical
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions
from tensorkiln.frontend.torch.layouts import formulas
from tensorkiln.frontend.torch.scalars import as_size, calculate, require
from tensorkiln.frontend.torch.tensors import element_type
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.ops.primitives.reindex import respell

Example = torch.Tensor | torch.SymInt
Ranges = Mapping[sympy.Expr, ValueRanges[Any]]


def declare_inputs(examples: Mapping[str, Example]) -> list[DeclaredInput]:
    """An exported program does not keep the names of its dimensions, so each is named after its first axis."""
    names: dict[sympy.Expr, str] = {}
    declared = []
    for name, example in examples.items():
        sizes = enumerate(_sizes(example))
        axes = tuple(int(size) if size.is_number else names.setdefault(size, f"{name}_dim{n}") for n, size in sizes)
        declared.append(DeclaredInput(name, element_type(example.dtype) if torch.is_tensor(example) else I64, axes))
    return declared


def add_inputs(
    graph: Graph, examples: Mapping[str, Example], ranges: Ranges, options: InputOptions
) -> dict[str, Value]:
    options.check_names(examples)
    asked = options.bind(Graph(), declare_inputs(examples))
    axes = [
        (f"axis {axis} of input {name!r}", traced, size)
        for name, example in examples.items()
        for axis, (traced, size) in enumerate(zip(_sizes(example), asked[name].shape, strict=True))
    ]
    narrowed: dict[Size, Size] = {}
    for where, traced, size in axes:
        narrowed[size] = _within(narrowed.get(size, size), *_bounds(traced, ranges), where)
    # An axis that follows from others, such as 2 * n + 1, is still given as a dimension of its own.
    roots: dict[sympy.Expr, Size] = {}
    derived: dict[Size, Size] = {}
    for where, traced, size in sorted(axes, key=lambda axis: not axis[1].is_symbol):
        formula = derived[size] = _solved(graph, traced, narrowed[size], roots)
        graph.require_equal(narrowed[size], formula, f"the program was exported for {where} to be {formula}")

    def add(name: str, value: Value) -> Value:
        if value.data is not None:
            return graph.constant(value.data)
        given = options.add_input(graph, name, TensorType(value.dtype, tuple(narrowed[size] for size in value.shape)))
        return respell(given, [derived[size] if isinstance(size, Symbol) else size for size in value.shape])

    return {name: add(name, asked[name]) for name in examples}


def with_empty_caches(ranges: Ranges, graph: fx.Graph) -> Ranges:
    """A cache, which is what a concatenation starts with, may be empty. PyTorch too runs a program on one."""
    relaxed = dict(ranges)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        parts, axis = (*node.args, node.kwargs.get("dim", 0))[:2]
        examples = (part.meta["val"] for part in parts)
        sizes = (_sizes(x)[axis] for x in examples if x.dim() == node.meta["val"].dim())
        first = next((size for size in sizes if size != 0), None)
        if first in ranges and ranges[first].lower == 2:
            relaxed[first] = ValueRanges(0, ranges[first].upper)
    return relaxed


def _sizes(example: Example) -> Sequence[sympy.Expr]:
    return formulas(example.shape if isinstance(example, torch.Tensor) else ())


def _bounds(traced: sympy.Expr, ranges: Ranges) -> tuple[int, int]:
    if traced.is_number:
        return int(traced), int(traced)
    if traced not in ranges:
        return 0, LARGEST_DIMENSION
    low, high = int(max(ranges[traced].lower, 0)), int(min(ranges[traced].upper, LARGEST_DIMENSION))
    # Tracing takes every dynamic size to be at least 2, and PyTorch itself runs the program with less.
    return 1 if low == 2 else low, high


def _within(size: Size, low: int, high: int, where: str) -> Size:
    least, most = (size, size) if isinstance(size, int) else (size.lowest, size.highest)
    if most < low or high < least or (low == high and least != most):
        allowed = low if low == high else f"from {low} to {high}"
        raise ModelError(
            f"{where} cannot be {size}: the program was exported for it to be {allowed}; "
            "export it again with dynamic_shapes="
        )
    if not isinstance(size, Symbol):
        return size
    low, high = max(low, least), min(high, most)
    return symbol(size.name, low, high, min(max(typical(size), low), high))


def _solved(graph: Graph, traced: sympy.Expr, size: Size, roots: dict[sympy.Expr, Size]) -> Size:
    """PyTorch's formula in our sizes. A symbol of its own that is new to `roots` is worked out from `size`."""
    if new := [root for root in traced.free_symbols if root not in roots]:
        slope, offset = traced.coeff(new[0], 1), traced.subs(new[0], 0)
        if not (slope.is_Integer and offset.is_Integer and slope > 0):
            raise UnsupportedError(f"an input's size of {traced} is not implemented")
        roots[new[0]] = (size - int(offset)) // int(slope)
    formula: Size = _evaluate(graph, str(traced), {str(root): value for root, value in roots.items()})
    return formula


def traced_size(graph: Graph, traced: int | torch.SymInt, known: Mapping[fx.Node, object]) -> Size:
    """An integer of the trace, such as a stride, in the sizes of the nodes that have been translated."""
    (formula,) = formulas([traced])
    if formula.is_number:
        return int(formula)
    terms: dict[str, object] = {}
    for node, ours in known.items():
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt) and isinstance(ours, Value | Size):
            terms.setdefault(str(example.node.expr), ours)
        elif isinstance(example, torch.Tensor) and isinstance(ours, Value):
            terms = dict(zip(map(str, _sizes(example)), ours.shape, strict=False)) | terms
    return as_size(_evaluate(graph, str(formula), terms))


def require_guards(graph: Graph, guards: Sequence[str], inputs: Mapping[str, Value]) -> None:
    """Guards are Python, such as `L['x'].size()[0] % 2 == 0`. Those on strides bear on no value."""
    names = {name: f"input{number}" for number, name in enumerate(inputs)}
    terms: dict[str, object] = {}
    for name, value in inputs.items():
        terms |= {f"{names[name]}.size()[{axis}]": size for axis, size in enumerate(value.shape)}
        terms[names[name]] = value if value.scalar is None else value.scalar

    def input_name(source: re.Match[str]) -> str:
        """The key of an argument in `**kwargs` is its name."""
        path = [first or second for first, second in re.findall(r"\['?(.*?)'?\]|\.(\w+)", source[0])]
        return next((name for name in ("_".join(path), "_".join(path[1:])) if name in inputs), source[0])

    for guard in guards:
        if ".stride()" not in guard and ".storage_offset()" not in guard:
            formula = _SOURCE.sub(lambda source: names.get(input_name(source), source[0]), guard)
            message = f"the program was exported for inputs with {_SOURCE.sub(input_name, guard)}"
            require(graph, _evaluate(graph, formula, terms), message)


_SOURCE = re.compile(r"\bL(?:\[[^]]*\]|\.(?!size\()\w+)+")
_SYNTAX: dict[type[ast.AST], object] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, object] = {
    **dict.fromkeys(("max", "Max", "sym_max"), torch.sym_max),
    **dict.fromkeys(("min", "Min", "sym_min"), torch.sym_min),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("float", "sym_float"), torch.sym_float),
    **{function.__name__: function for function in (math.floor, math.ceil, math.trunc, round, operator.abs)},
}


def _evaluate(graph: Graph, formula: str, terms: Mapping[str, object]) -> Any:
    def apply(function: object, operands: Sequence[ast.expr]) -> Any:
        values, combine = [*map(visit, operands)], partial(calculate, graph, function)
        return reduce(combine, values) if len(values) > 1 else combine(*values)

    def visit(node: ast.expr) -> Any:
        if (text := ast.unparse(node)) in terms:
            return terms[text]
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.BinOp(left, op, right) if type(op) in _SYNTAX:
                return apply(_SYNTAX[type(op)], (left, right))
            case ast.UnaryOp(op, operand) if type(op) in _SYNTAX:
                return apply(_SYNTAX[type(op)], (operand,))
            case ast.BoolOp(op, operands):
                return apply(_SYNTAX[type(op)], operands)
            case ast.Compare(left, [op], [right]) if type(op) in _SYNTAX:
                return apply(_SYNTAX[type(op)], (left, right))
            case ast.Compare(left, [first, *later], [middle, *rest]) if later:
                return apply(operator.and_, (ast.Compare(left, [first], [middle]), ast.Compare(middle, later, rest)))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands) if name in _FUNCTIONS:
                return apply(_FUNCTIONS[name], operands)
        raise UnsupportedError(f"the program holds only where {formula}, and {text} cannot be checked")

    return visit(ast.parse(formula, mode="eval").body)
