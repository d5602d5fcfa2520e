"""Gives a graph's results the strides and the shared memory that they have in eager PyTorch.

What follows a graph break may view a result in that layout, or write to it and read the change through another. A
compiled model returns separate, contiguous arrays. Dynamo's examples of the results say what they should be.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tensorkiln.frontend.torch.layouts import formulas, is_plain, is_symbolic, memory_order, share_storage, storage_of
from tensorkiln.ops.primitives.reindex import inverse_order

_REMEMBERED_LAYOUTS = 1024
"""SymPy takes longer to work one out than a small model takes to run."""

Bindings = tuple[tuple[sympy.Expr, int], ...]


class _Layout(NamedTuple):
    """In formulas of dynamo's symbols, or in numbers."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    @staticmethod
    def of(example: torch.Tensor) -> _Layout:
        return _Layout(formulas(example.shape), formulas(example.stride()), *formulas([example.storage_offset()]))

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return set().union(*(size.free_symbols for size in (*self.shape, *self.strides, self.offset)))

    @property
    def end(self) -> Any:
        """The offset after that of the last element."""
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else self.offset + sum(steps) + 1


class Results:
    def __init__(self, module: fx.GraphModule) -> None:
        nodes: Any = module.graph.output_node().args[0]
        placeholders = module.graph.find_nodes(op="placeholder")
        self._examples = [_example(node) for node in nodes]
        given = [_example(node) for node in placeholders]
        self._sizes = {x.node.expr: n for n, x in enumerate(given) if is_symbolic(x)}
        tensors = {n: x for n, x in enumerate(self._examples) if isinstance(x, torch.Tensor)}
        self._numbers = [n for n, x in enumerate(self._examples) if x is not None and n not in tensors]
        self._layouts = {n: _Layout.of(x) for n, x in tensors.items()}

        # A size that depends on the data is known if it is the size of an axis of a result.
        axes = ((size, (n, axis)) for n, layout in self._layouts.items() for axis, size in enumerate(layout.shape))
        self._measured = {size: place for size, place in axes if size.is_symbol and size not in self._sizes}
        known = set().union(*(size.free_symbols for size in (*self._sizes, *self._measured)))
        placed = [n for n in tensors if self._layouts[n].symbols <= known]

        sources = {n: source for n in placed if (source := _viewed_argument(nodes[n]))}
        self._views = {n: (placeholders.index(x), _Layout.of(_example(x))) for n, x in sources.items()}
        """For a view of an argument: which that is, and its layout when it was traced."""
        groups = _by_storage({n: tensors[n] for n in placed if n not in sources})
        self._groups = [group for group in groups if len(group) > 1 or not is_plain(tensors[group[0]])]
        """The other results that are not right as the model returns them, by their storage."""
        self._orders = {n: order for group in self._groups for n in group if (order := memory_order(tensors[n]))}
        self._left_out = set(sources) - {number for number, _ in self._measured.values()}

        self.count = len(nodes)
        self.differentiable = [n for n, x in tensors.items() if x.requires_grad and n not in sources]

    def to_compute(self, results: Sequence[Any]) -> list[Any]:
        """What the model should return, while it is traced. A dense result is computed in the order of its memory."""
        return [
            None if n in self._left_out else x.permute(self._orders[n]) if n in self._orders else x
            for n, x in enumerate(results)
        ]

    def restore(self, results: list[Any], arguments: Sequence[Any]) -> list[Any]:
        """From what the model returned."""
        for number in self._numbers:
            results[number] = results[number].item()
        if not self._groups and not self._views:
            return results
        for number, order in self._orders.items():
            results[number] = results[number].permute(inverse_order(order))
        bindings = (
            *((size, arguments[number]) for size, number in self._sizes.items()),
            *((size, results[number].shape[axis]) for size, (number, axis) in self._measured.items()),
        )
        for group in self._groups:
            layouts = {number: _evaluated(self._layouts[number], bindings) for number in group}
            storage = self._storage(results, layouts)
            for number, layout in layouts.items():
                results[number] = _tensor_in(storage, results[number].dtype, layout)
        for number, (source, traced) in self._views.items():
            layout, start = _evaluated(self._layouts[number], bindings), _evaluated(traced, bindings).offset
            results[number] = _view_of(arguments[source], start, self._examples[number].dtype, layout)
        return results

    def _storage(self, results: Sequence[Any], layouts: Mapping[int, _Layout]) -> torch.UntypedStorage:
        """One that has all these results in their places. If one of them fills it, nothing is copied."""
        size = max(layout.end * results[number].itemsize for number, layout in layouts.items())
        for number in layouts:
            if number in self._orders and results[number].nbytes == size:
                filled: torch.UntypedStorage = results[number].untyped_storage()
                return filled
        # NumPy's zeros cost nothing until they are touched, and a result may be a thin slice of a large tensor.
        storage = torch.from_numpy(np.zeros(size, np.uint8)).untyped_storage()
        for number, layout in layouts.items():
            # PyTorch refuses to write to an expanded axis.
            once = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
            _tensor_in(storage, results[number].dtype, layout)[once] = results[number][once]
        return storage


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _by_storage(tensors: Mapping[int, torch.Tensor]) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for number, tensor in tensors.items():
        groups.setdefault(storage_of(tensor), []).append(number)
    return list(groups.values())


def _viewed_argument(node: fx.Node) -> fx.Node | None:
    """Followed through the graph, since arguments that shared a storage when it was traced need not do so again."""
    example = _example(node)
    while node.op != "placeholder":
        sources = (x for x in node.all_input_nodes if any(share_storage(y, example) for y in tree_leaves(_example(x))))
        if (source := next(sources, None)) is None:
            return None
        node = source
    return node


@lru_cache(_REMEMBERED_LAYOUTS)
def _evaluated(layout: _Layout, bindings: Bindings) -> _Layout:
    def numbers(sizes: Sequence[sympy.Expr]) -> tuple[int, ...]:
        return tuple(int(size.xreplace({symbol: sympy.Integer(n) for symbol, n in bindings})) for size in sizes)

    return _Layout(numbers(layout.shape), numbers(layout.strides), *numbers([layout.offset]))


def _tensor_in(storage: torch.UntypedStorage, dtype: torch.dtype, layout: _Layout) -> torch.Tensor:
    """Autograd does not take it for a view, which could not be written to once it is tied to the graph's inputs."""
    return torch.empty(0, dtype=dtype).set_(storage, layout.offset, layout.shape, layout.strides)


def _view_of(argument: torch.Tensor, traced_offset: int, dtype: torch.dtype, layout: _Layout) -> torch.Tensor:
    """The argument may start elsewhere in its storage than it did when it was traced."""
    moved = (argument.storage_offset() - traced_offset) * argument.itemsize // dtype.itemsize
    layout = layout._replace(offset=layout.offset + moved)
    return (
        argument.as_strided(*layout)
        if dtype == argument.dtype
        else _tensor_in(argument.untyped_storage(), dtype, layout)
    )
