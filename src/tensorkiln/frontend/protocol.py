"""What the compiler and the tools may ask of a source model, whatever its format.

A format is a package with one subclass of `Frontend`, and an entry in `source.FRONTENDS`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from tensorkiln.core.dtypes import DType
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.graph.graph import Graph


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    """None where the model does not say."""


@dataclass(frozen=True)
class SourceNode:
    name: str
    operator: str
    reads: Sequence[str]
    results: Sequence[str]
    """Each can be named in `outputs=`."""


class Frontend(ABC):
    """One source model. It is not parsed until a method needs its content."""

    format: ClassVar[str]
    """As messages name it."""
    onnx_converter: ClassVar[str] = "an exporter"
    """What a message recommends where a tool reads only ONNX."""
    has_signatures: ClassVar[bool] = False
    """Whether a model may have several functions, of which `signature=` picks one."""
    reader_bytes: ClassVar[int] = 0
    """The memory that the format's library takes once it is imported, where a parallel build must allow for it."""

    def __init__(self, source: object) -> None:
        self.source = source

    @classmethod
    @abstractmethod
    def recognize(cls, source: object) -> Self | None:
        """None if the source has another format. Every source is offered, so this must import no optional library."""

    @abstractmethod
    def to_graph(self, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators) -> Graph:
        """One UnsupportedError lists all that is refused; see `refusals`."""

    @abstractmethod
    def operator_names(self) -> Iterable[str]:
        """The operator of each node, as the source has it."""

    @property
    def name(self) -> str:
        """The file's stem, or nothing if the source is no file."""
        return Path(os.fsdecode(self.source)).stem if isinstance(self.source, str | os.PathLike) else ""

    @property
    def engines(self) -> tuple[str, ...]:
        """The packages of the other engines that run it: references for `verify`, and peers for `bench`."""
        return ()

    def run_passes(self, passes: Sequence[Any]) -> None:
        """Apply the user's own passes to a copy of the model, which `to_graph` then imports."""
        if passes:
            raise ModelError("passes work on a ModelProto, so the source must be an ONNX model")

    def data_files(self) -> Sequence[str]:
        """The other files that the model needs, relative to its folder and inside it. They are fetched if need be."""
        return ()

    def declared_ports(self) -> tuple[list[Port], list[Port]]:
        """The inputs and the outputs, as far as they are known without importing the model."""
        return [], []

    def weight_types(self) -> Iterable[DType]:
        """The types in which another engine may round the results of layers."""
        return ()

    def nodes_behind(self, outputs: Sequence[str]) -> Sequence[SourceNode]:
        """Those that compute these values, each after its operands. Without them, `verify` names no faulty node."""
        return ()
