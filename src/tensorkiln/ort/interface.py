"""What a model declares, as ONNX Runtime shows it. It is cached, so that a second process need not parse the model."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import DType
from tensorkiln.runtime.description import DTYPE_NAMES

Axes: TypeAlias = tuple[int | str | None, ...]
"""For each axis a fixed size, the name of a dimension, or None for any size."""

Labels: TypeAlias = list[int] | list[str]

SEED = "tensorkiln.seed"
"""The extra input of a compiled model that draws random numbers."""

_IRREGULAR_NAMES = {
    "float32": "float",
    "float64": "double",
    "float8_e8m0fnu": "float8e8m0",
    "float4_e2m1fn": "float4e2m1",
}


def shapes_output(sequence: str) -> str:
    """The name of the extra output that has a row for each item of a sequence: its shape, and its size."""
    return f"tensorkiln.shapes.{sequence}"


def tensor_type(dtype_name: str) -> str:
    """From NumPy's name for the elements' type."""
    return f"tensor({_IRREGULAR_NAMES.get(dtype_name, dtype_name.replace('_', ''))})"


class NodeArg:
    def __init__(self, port: Port) -> None:
        self.name, self.type, self._axes = port.name, port.type, port.axes

    @property
    def shape(self) -> list[int | str | None]:
        """A new list, which programs fill in. Empty for a scalar, and also where the rank is unknown."""
        return list(self._axes or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    """Such as `tensor(float)`."""
    element_type: int
    """ONNX's code."""
    axes: Axes | None
    """None where the rank is unknown."""
    labels: Labels = field(default_factory=list)
    """For a classifier's output: the keys of its maps, or the strings that the compiled model gives by number."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return DType(DTYPE_NAMES[self.element_type]).numpy

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional")

    @property
    def is_numeric_tensor(self) -> bool:
        return "seq" not in self.type and not self.labels


@dataclass(frozen=True)
class Interface:
    inputs: list[Port]
    overridable: list[Port]
    """The initializers that a run may replace."""
    outputs: list[Port]
    metadata: ModelMetadata
    data_files: list[str]
    """Relative to the model's folder."""

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, text: bytes) -> Self:
        fields = json.loads(text)
        ports = {key: [*map(_port, fields[key])] for key in ("inputs", "overridable", "outputs")}
        return cls(**ports, metadata=ModelMetadata(**fields["metadata"]), data_files=fields["data_files"])


def _port(fields: dict[str, Any]) -> Port:
    axes = fields.pop("axes")
    return Port(**fields, axes=None if axes is None else tuple(axes))
