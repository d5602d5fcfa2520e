"""A TFLite model as plain data. Every index in it has been checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.core.dtypes import U64, Array, DType
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.ops.composites.quantized.tensors import Encoding

COMPLEX = "complex64"
_HELD_AS = {COMPLEX: U64, "int4": DType.I8, "int2": DType.I8, "uint4": DType.U8}
"""The graph has no complex numbers, so it moves them as their bits. Integers below a byte are unpacked."""


def dtype_named(name: str) -> DType:
    try:
        return _HELD_AS.get(name) or DType(name)
    except ValueError:
        raise UnsupportedError(f"tensors of type {name} are not implemented") from None


def distinct_names(names: Iterable[str]) -> list[str]:
    """A name that is empty or taken gets its position added."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names):
        while not name or name in taken:
            name = f"{name or 'tensor'}_{position}"
        taken[name] = None
    return list(taken)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    """No other in its subgraph has the same."""
    type_name: str
    shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    """The shape, with None for each size that may change."""
    is_variable: bool
    """A recurrent layer keeps its state in it from one run to the next."""
    read: Callable[[], Array] | None
    """The elements, if it is a constant."""
    read_encoding: Callable[[], Encoding] | None
    """If it is quantised."""

    @property
    def dtype(self) -> DType:
        return dtype_named(self.type_name)


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    """A built-in operator's name in the schema, or a custom one's own."""
    name: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    options: Mapping[str, Any]
    """By their names in the schema. An enumeration is given by its name too."""
    is_custom: bool

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor]

    @property
    def callees(self) -> dict[str, int]:
        """The options that number a subgraph."""
        return {} if self.is_custom else {k: v for k, v in self.options.items() if k.endswith("_subgraph_index")}


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True)
class Entry:
    """A subgraph that a user can run. Its ports have the names of its signature, if it has one."""

    signature: str | None
    subgraph: Subgraph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


@dataclass(frozen=True)
class Model:
    subgraphs: tuple[Subgraph, ...]
    """None calls itself, however indirectly."""
    main: Entry
    signatures: Mapping[str, Entry]
