"""The adapter from an operator to `torch.library`: a kernel, a shape rule, a backward pass and an autocast rule."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import torch

from tensorkiln.core.dtypes import BF16, Array, DType
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.core.indexing import evaluate_with
from tensorkiln.core.symbolic import Maximum, Minimum, Quotient, Remainder, Size
from tensorkiln.frontend.custom import REGISTERED_WITH_TORCH
from tensorkiln.lang.operators import Operator
from tensorkiln.lang.variants import Variant

_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}
_ON_TORCH_SIZES: dict[type, Callable[[Any, Any], Any]] = {
    Quotient: lambda a, b: a // b,
    Remainder: lambda a, b: a % b,
    Minimum: torch.sym_min,
    Maximum: torch.sym_max,
}

_Tensors = Sequence[torch.Tensor | None]


def custom_op(operator: Operator, name: str, *, results: int = 1) -> Callable[..., Any]:
    """Register an operator as `torch.ops.NAMESPACE.NAME`, for CPU tensors. `results` is how many it returns."""
    if not isinstance(operator, Operator):
        raise ModelError(f"custom_op takes what lang.operator makes, not {operator!r}")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise ModelError(f"the name of a custom operator is like 'mylib::{operator.name}', not {name!r}")
    definition = operator._definition
    parameters = definition.signature.parameters
    inputs = [
        f"Tensor{'? ' + each + '=None' if parameters[each].default is None else ' ' + each}"
        for each in definition.inputs
    ]
    settings = [each for each in parameters.values() if each.kind == each.KEYWORD_ONLY]
    namespace = getattr(inspect.unwrap(operator._written("a name in PyTorch").function), "__globals__", {})
    attributes = ["*"] * bool(settings) + [_declaration(each, namespace) for each in settings]
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    gradients = [operator.gradient(each) for each in definition.inputs]

    def forward(run: Callable[..., list[torch.Tensor]], /, *tensors: torch.Tensor | None, **given: Any) -> Any:
        found = run(operator, tensors, given)
        if len(found) != results:
            raise ModelError(f"{operator.name} has {len(found)} results; pass results={len(found)} to custom_op")
        return found[0] if results == 1 else tuple(found)

    def backward(run: Callable[..., list[torch.Tensor]], tensors: _Tensors, wanted: int, /, **given: Any) -> Any:
        like = tensors[wanted]
        assert like is not None
        return run(gradients[wanted], tensors, given)[0].to(like.dtype)

    op = _register(name, f"({', '.join([*inputs, *attributes])}) -> {returns}", forward)
    backward_schema = f"({', '.join(['Tensor?[] _tensors', 'int _wanted', *attributes])}) -> Tensor"
    backward_op = _register(f"{name}_backward", backward_schema, backward)

    def remember(ctx: Any, inputs: _Tensors, output: object, keyword_only_inputs: Any = None) -> None:
        ctx.save_for_backward(*inputs)
        ctx.attributes = keyword_only_inputs or {}

    def differentiate(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors, needed = [*ctx.saved_tensors, *upstream], enumerate(ctx.needs_input_grad)
        return tuple(backward_op(tensors, n, **ctx.attributes) if is_needed else None for n, is_needed in needed)

    op.register_autograd(differentiate, setup_context=remember)
    op.register_autocast("cpu", torch.float32)
    REGISTERED_WITH_TORCH[name] = operator
    return op  # type: ignore[no-any-return]


def _register(name: str, schema: str, call: Callable[..., Any]) -> Any:
    op = torch.library.custom_op(name, partial(call, _run), mutates_args=(), device_types="cpu", schema=schema)
    op.register_fake(lambda *arguments, **keywords: call(_imagine, *arguments, **keywords))
    return op


def _declaration(attribute: inspect.Parameter, namespace: dict[str, Any]) -> str:
    """Its type comes from its annotation, or else from its default."""
    hint, default = attribute.annotation, attribute.default
    if isinstance(hint, str):  # A postponed annotation, which may name what is only imported for a type checker.
        with suppress(NameError):
            hint = get_type_hints(SimpleNamespace(__annotations__={"hint": hint}), namespace)["hint"]
        hint = attribute.empty if isinstance(hint, str) else hint
    if hint is attribute.empty:
        hint = tuple[type(default[0])] if isinstance(default, tuple) and default else type(default)  # type: ignore[misc]
    is_list = get_origin(hint) in (tuple, list, Sequence) and bool(get_args(hint))
    if (element := get_args(hint)[0] if is_list else hint) not in _SCHEMA_TYPES:
        raise ModelError(f"annotate the attribute {attribute.name} as bool, int, float, str or a tuple of one of those")
    shown = "" if default is attribute.empty else f"={list(default) if is_list else default!r}"
    declaration = f"{_SCHEMA_TYPES[element]}{'[]' * is_list} {attribute.name}{shown}"
    try:
        torch._C.parse_schema(f"check::attribute({declaration}) -> ()")
    except RuntimeError:
        raise ModelError(f"PyTorch cannot declare `{declaration}`; give it another default, or none") from None
    return declaration


def _run(operator: Operator, tensors: _Tensors, attributes: Mapping[str, Any]) -> list[torch.Tensor]:
    found = operator(*[None if tensor is None else _as_array(tensor) for tensor in tensors], **attributes)
    return [_as_tensor(array) for array in (found if isinstance(found, tuple) else (found,))]


def _as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(BF16.numpy)
    return tensor.numpy(force=True)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _imagine(operator: Operator, tensors: _Tensors, attributes: Mapping[str, Any]) -> list[torch.Tensor]:
    """The results' types, from a trace alone: nothing is compiled."""
    tensors, attributes = operator._definition.bind(tensors, attributes)
    kinds = tuple(None if x is None else (_dtype_of(x).numpy, x.ndim) for x in tensors)
    shapes = [() if x is None else x.shape for x in tensors]
    variant: Variant = operator._variants.find(kinds, shapes, attributes)
    sizes: dict[Size, Any] = {}
    for declared, shape in zip(variant.inputs, shapes, strict=True):
        for own, given in zip(declared.shape if declared else (), shape, strict=True):
            expected = own if isinstance(own, int) else sizes.setdefault(own, given)
            torch._check_with(InputError, given == expected, lambda: f"the inputs of {operator.name} do not match")
    like = next(x for x in tensors if x is not None)
    evaluate = partial(evaluate_with, values=sizes, meanings=_ON_TORCH_SIZES)
    return [
        like.new_empty([*map(evaluate, result.shape)], dtype=getattr(torch, result.dtype.value))
        for result in variant.results
    ]


def _dtype_of(tensor: torch.Tensor) -> DType:
    try:
        return DType(str(tensor.dtype).removeprefix("torch."))
    except ValueError:
        raise InputError(f"an operator cannot take a tensor of {tensor.dtype}") from None
