"""Notices, cheaply enough for every call, that weights are no longer those that were compiled."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence

import torch

from tensorkiln.frontend.torch.tensors import as_array

_version = operator.attrgetter("_version")


class Snapshot:
    def __init__(self, weights: Sequence[torch.Tensor], on_death: Callable[[object], object]) -> None:
        """`on_death` is called when one of the tensors is destroyed."""
        self._watchers = [weakref.ref(weight, on_death) for weight in weights]
        # While the memory is held, no `weight.data = other` can come to have the same address.
        self._storages = [weight.untyped_storage() for weight in weights]
        # A batch norm in training updates its running statistics without counting a version, so those are compared.
        self._statistics = [
            as_array(x) for x in weights if x.dim() == 1 and x.is_contiguous() and not isinstance(x, torch.nn.Parameter)
        ]
        self._state = self._state_of(weights)

    def is_current(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._state_of(weights) == self._state

    def _state_of(self, weights: Sequence[torch.Tensor]) -> object:
        addresses = [*map(torch.Tensor.data_ptr, weights)]
        return addresses, [*map(_version, weights)], b"".join(self._statistics)  # type: ignore[arg-type]
