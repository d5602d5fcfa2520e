"""The table by which PyTorch rewrites the operators that have no translation into those that do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.operators import OPERATORS
from tensorkiln.frontend.torch.registry import operator_name

_FOREACH = "aten::_foreach_"
_ON_ONE_TENSOR: dict[str, Callable[..., torch.Tensor]] = {
    # These two take numbers too, which torch.maximum and torch.minimum do not.
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, a, b, factor=1: x + factor * a * b,
    "addcdiv": lambda x, a, b, factor=1: x + factor * a / b,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
    "copy": torch.ops.aten.copy.default,
    "zero": torch.zeros_like,
}
"""Any other `_foreach_` operator applies PyTorch's function of the same name."""


def decompositions(kept_whole: Collection[str], untranslated: Collection[OpOverload] = ()) -> Any:
    """`kept_whole` names custom operators. Those in `untranslated` are decomposed although they have translations."""
    table = torch.export.default_decompositions()
    for overload in list(table):
        name = operator_name(overload)
        if (name in OPERATORS and overload not in untranslated) or name.partition(".")[0] in kept_whole:
            del table[overload]
    for overload in _foreach_overloads():
        table[overload] = partial(_for_each, overload)
    fold = torch.ops.aten.unfold_backward.default
    table[fold] = partial(_fold_without_gaps, table[fold])
    return table


def _fold_without_gaps(
    fold: Callable[..., torch.Tensor], windows: torch.Tensor, shape: Sequence[int], axis: int, size: int, step: int
) -> torch.Tensor:
    """PyTorch undoes a write to an `unfold` view with this, which gives zeros for the elements that no window holds."""
    count, length = (windows.shape[axis % len(shape)], shape[axis]) if shape else (1, 1)
    # It refuses a write to windows that overlap, so those come from another operator, such as `istft`.
    may_overlap = step < size and not statically_known_true(count == 1)
    if not may_overlap and not statically_known_true(count * size == length):
        raise UnsupportedError("a write through `unfold` needs windows that cover the whole axis; write to a slice")
    return fold(windows, shape, axis, size, step)


@cache
def _foreach_overloads() -> list[OpOverload]:
    """The functional ones, which are all that is left in a functional program."""
    schemas = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith(_FOREACH))
    return [
        getattr(getattr(torch.ops.aten, schema.name.removeprefix("aten::")), schema.overload_name or "default")
        for schema in schemas
        if not schema.is_mutable
    ]


def _for_each(overload: OpOverload, *arguments: Any, **keywords: Any) -> list[torch.Tensor]:
    """A list has an argument for each call. Anything else is shared."""
    name = overload._schema.name.removeprefix(_FOREACH)
    function = _ON_ONE_TENSOR.get(name) or getattr(torch, name)
    count = next(len(x) for x in arguments if isinstance(x, Sequence))
    columns = [x if isinstance(x, Sequence) else [x] * count for x in arguments]
    return [function(*row, **keywords) for row in zip(*columns, strict=True)]
