"""Runs a TorchScript graph in Python, one PyTorch call to a node, so that `torch.export` can trace it.

TorchScript's own interpreter cannot take symbolic sizes. PyTorch's converter to exported programs makes a `cond` of
every `if`, also of those on sizes, and its ONNX exporter fails on many plain modules.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

from tensorkiln.core.errors import ModelError, UnsupportedError

_MOST_PASSES = 4096
"""Loops are unrolled."""


def _number(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: convert(x.item() if isinstance(x, torch.Tensor) else x)


def _extreme(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *xs: functools.reduce(choose, xs[0] if len(xs) == 1 else xs)


_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow", "floordiv", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__")},
    **dict.fromkeys(("div", "true_divide"), operator.truediv),
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,
    "max": _extreme(torch.sym_max),
    "min": _extreme(torch.sym_min),
    "__not__": torch.sym_not,
    "slice": lambda items, start, stop, step: items[start:stop:step],
    "add_": operator.iadd,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda number, start, step: start + number * step,
}
"""For nodes that have no tensor among their operands."""

_STRUCTURE: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    **dict.fromkeys(("ListUnpack", "TupleUnpack", "unchecked_cast", "data"), lambda x: x),
    **dict.fromkeys(("TupleIndex", "__getitem__"), operator.getitem),
    "_set_item": lambda items, key, x: operator.setitem(items, key, x) or items,
    "append": lambda items, x: items.append(x) or items,
    "list": list,
    "__contains__": operator.contains,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "numel": lambda x: x.numel(),
    "dim": lambda x: x.dim(),
    "device": lambda x: x.device if isinstance(x, torch.Tensor) else torch.device(x),
    "Int": _number(torch.sym_int),
    "Float": _number(torch.sym_float),
    "Bool": _number(lambda x: x if isinstance(x, bool | torch.SymBool) else x != 0),
    **dict.fromkeys(("ScalarImplicit", "IntImplicit", "FloatImplicit"), _number(lambda x: x)),
    **dict.fromkeys(("Uninitialized", "warn"), lambda *_: None),
    # A tracer writes a size as a tensor. It stays a number here, unless it meets a real tensor.
    "NumToTensor": lambda x: x,
}


def replay(block: Any, inputs: Sequence[Any], outer: dict[int, Any] | None = None) -> list[Any]:
    """The results of a frozen graph, or of a block in one."""
    known = (outer or {}) | dict(zip((value.unique() for value in block.inputs()), inputs, strict=True))
    for node in block.nodes():
        result = _run(node, [known[value.unique()] for value in node.inputs()], known)
        is_many = node.outputsSize() != 1 or node.kind() in ("prim::ListUnpack", "prim::TupleUnpack")
        results = result if is_many or node.kind() in ("prim::If", "prim::Loop") else [result]
        known.update(zip((value.unique() for value in node.outputs()), results or (), strict=False))
    return [known[value.unique()] for value in block.outputs()]


def _run(node: Any, operands: list[Any], known: dict[int, Any]) -> Any:
    namespace, _, name = node.kind().partition("::")
    match node.kind():
        case "prim::Constant":
            return node.output().toIValue()
        case "prim::If":
            then, otherwise = node.blocks()
            return _branch(operands[0], then, otherwise, known)
        case "prim::Loop":
            return _loop(next(node.blocks()), known, *operands)
        case "prim::RaiseException":
            raise ModelError(f"the TorchScript module raises an error at these shapes: {operands[0]}")
        case "prim::ConstantChunk":
            return operands[0].chunk(node.i("chunks"), node.i("dim"))
        case "prim::GetAttr" | "prim::SetAttr":
            # Freezing has made a constant of every attribute that stays as it is.
            name = node.s("name")
            raise UnsupportedError(f"the module changes its {name!r}, or is in training mode; call model.eval() first")
        case "aten::format":
            return operands[0].format(*operands[1:])
    if namespace in ("aten", "prim"):
        if name in _STRUCTURE:
            return _STRUCTURE[name](*operands)
        if (numbers := _as_numbers(name, operands)) is not None:
            return numbers
    if node.schema() == "(no schema)":
        raise UnsupportedError(f"TorchScript's {node.kind()} is not implemented")
    schema = torch._C.parse_schema(node.schema())
    overload = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    given = [(each, _fitted(each, x)) for each, x in zip(schema.arguments, operands, strict=False)]
    return overload(*(x for each, x in given if not each.kwarg_only), **{a.name: x for a, x in given if a.kwarg_only})


def _as_numbers(name: str, operands: list[Any]) -> Any:
    """The result, if this is arithmetic on numbers or lists. A tracer writes its constants as tensors."""
    if name not in _PYTHON or all(isinstance(x, torch.Tensor) for x in operands[:2]):
        return None
    if name in ("max", "min", "slice") and isinstance(operands[0], torch.Tensor):
        return None
    if any(isinstance(x, torch.Tensor) and (x.dim() or is_fake(x)) for x in operands):
        return None
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        numbers = [x.item() if isinstance(x, torch.Tensor) else x for x in operands]
    if name in ("add", "sub") and len(numbers) == 3:
        numbers = [numbers[0], numbers[1] * numbers[2]]
    elif name == "div" and len(numbers) == 3:
        *numbers, rounding = numbers
        if rounding:
            return numbers[0] // numbers[1] if rounding == "floor" or numbers[0] >= 0 else -(-numbers[0] // numbers[1])
    return _PYTHON[name](*numbers)


def _fitted(parameter: Any, x: Any) -> Any:
    if isinstance(parameter.type, torch.TensorType) and not isinstance(x, torch.Tensor):
        return _as_tensor(x)
    return x


def _as_tensor(x: Any) -> torch.Tensor:
    return (
        x
        if isinstance(x, torch.Tensor)
        else torch.scalar_tensor(x, dtype=torch.float64 if isinstance(x, float | torch.SymFloat) else torch.int64)
    )


def _branch(condition: Any, then: Any, otherwise: Any, known: dict[int, Any]) -> list[Any]:
    """A condition on sizes is decided now, and the export then requires it of every run."""
    try:
        taken = then if condition else otherwise
    except GuardOnDataDependentSymNode:
        keys = [key for key in dict.fromkeys(_reads(then) + _reads(otherwise)) if torch.is_tensor(known.get(key))]

        def side(block: Any) -> Callable[..., tuple[Any, ...]]:
            return lambda *xs: tuple(x.clone() for x in replay(block, (), known | dict(zip(keys, xs, strict=True))))

        operands = tuple(known[key] for key in keys)
        return list(torch.ops.higher_order.cond(condition, side(then), side(otherwise), operands))
    return replay(taken, (), known)


def _reads(block: Any) -> list[int]:
    nodes = [*block.nodes(), block.returnNode()]
    own = [value.unique() for node in nodes for value in node.inputs()]
    return own + [key for node in nodes for inner in node.blocks() for key in _reads(inner)]


def _loop(body: Any, known: dict[int, Any], most: int, goes_on: Any, *state: Any) -> Sequence[Any]:
    for number in range(most):
        if not goes_on:
            break
        if number == _MOST_PASSES:
            raise UnsupportedError(f"a loop in TorchScript may make at most {_MOST_PASSES} passes")
        goes_on, *state = replay(body, (number, *state), known)  # type: ignore[assignment]
    return state
