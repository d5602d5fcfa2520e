"""Arguments that overlap in memory, in a graph that writes to one of them.

A compiled model's inputs are separate arrays, so a write to one would not be seen through the other. The model is
given the stretch of memory that holds them instead, and the program is exported with the arguments taken from it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.layouts import share_storage


class _Member(NamedTuple):
    argument: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_written: bool

    def view_of(self, memory: torch.Tensor) -> torch.Tensor:
        return _as_type(memory.as_strided(self.shape, self.strides, self.offset), self.dtype)


@dataclass(frozen=True)
class Overlap:
    members: tuple[_Member, ...]
    """The first starts the stretch, which takes its place among the arguments."""
    length: int

    @property
    def argument(self) -> int:
        return self.members[0].argument

    def memory(self, arguments: Sequence[Any]) -> torch.Tensor:
        stretch: torch.Tensor = arguments[self.argument].detach().as_strided((self.length,), (1,))
        return stretch


class OverlappingRun(fx.Interpreter):
    """Runs a graph, to be traced, whose arguments have the memory of each overlap in the place of its first member.

    PyTorch cannot make a write functional if it goes through a view of an `as_strided` view. So a member that is
    written to is a copy, and each write to it is passed on to the memory and from there to the other copies.
    """

    def __init__(self, module: fx.GraphModule, overlaps: Sequence[Overlap], arguments: Sequence[Any]) -> None:
        super().__init__(module)
        self.arguments = list(arguments)
        self._copies: list[tuple[_Member, torch.Tensor, torch.Tensor]] = []
        for overlap in overlaps:
            memory = arguments[overlap.argument]
            for member in overlap.members:
                tensor = member.view_of(memory)
                if member.is_written:
                    tensor = torch.empty_strided(member.shape, member.strides, dtype=member.dtype).copy_(tensor)
                    self._copies.append((member, tensor, memory))
                self.arguments[member.argument] = tensor

    def run_node(self, n: fx.Node) -> Any:
        versions = [copy._version for _, copy, _ in self._copies]
        result = super().run_node(n)
        changed = [entry for entry, version in zip(self._copies, versions, strict=True) if entry[1]._version != version]
        for member, copy, memory in changed:
            new = _as_type(copy, memory.dtype)
            memory.copy_(memory.as_strided_scatter(new, member.shape, member.strides, member.offset))
        for member, copy, memory in self._copies if changed else ():
            copy.copy_(member.view_of(memory))
        return result


def _as_type(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype == dtype else x.view(dtype)


def overlaps(arguments: Sequence[Any], written: Collection[int]) -> tuple[Overlap, ...]:
    """Dynamo's guards say nothing of these, so each call has to look."""
    if not written:
        return ()
    extents = sorted((*_extent(x), n) for n, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.numel())
    groups: list[list[int]] = []
    reached = 0
    for start, end, number in extents:
        if start >= reached:
            groups.append([])
        groups[-1].append(number)
        reached = max(reached, end)
    return tuple(
        _overlap(arguments, group, written) for group in groups if len(group) > 1 and any(n in written for n in group)
    )


def stand_in(x: torch.Tensor) -> torch.Tensor:
    """A tensor of the same layout that overlaps no other, for tracing. Its memory is never touched."""
    if x.layout != torch.strided or type(x.detach()) is not torch.Tensor:
        return x.detach()
    start, end = _extent(x)
    memory = torch.empty(x.storage_offset() + (end - start) // x.itemsize, dtype=x.dtype)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _extent(x: torch.Tensor) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    if x.is_contiguous():
        return x.data_ptr(), x.data_ptr() + x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def _overlap(arguments: Sequence[Any], group: Sequence[int], written: Collection[int]) -> Overlap:
    tensors = [arguments[number] for number in group]
    first = tensors[0]
    if not all(share_storage(x, first) and x.itemsize == first.itemsize for x in tensors):
        raise UnsupportedError(
            "the graph writes to a tensor whose memory another input has too, with another storage or element size"
        )
    members = (
        _Member(
            number, x.dtype, tuple(x.shape), x.stride(), x.storage_offset() - first.storage_offset(), number in written
        )
        for number, x in zip(group, tensors, strict=True)
    )
    return Overlap(tuple(members), (max(_extent(x)[1] for x in tensors) - first.data_ptr()) // first.itemsize)
