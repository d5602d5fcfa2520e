"""manifest.json: what a bundle holds, and how to call it."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from tensorkiln.core.dim import Dim
from tensorkiln.core.dtypes import DType
from tensorkiln.core.errors import BundleError, ModelError

Shape = tuple[int, ...]

FILE = "manifest.json"
FORMAT = "tensorkiln bundle"
VERSION = 1

NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")
"""A model's name starts C symbols and is part of file names."""

DEVICES = ("opencl", "cuda")
TENSORRT = "tensorrt"
"""Among a manifest's providers."""
EMITS = ("shared", "static", "source")
_SHARED_SUFFIXES = {"aarch64-macos": "dylib", "x86_64-windows": "dll", "wasm32": "wasm"}
_FILE_PATTERN = re.compile(r"\w[\w.]*", re.ASCII)


@dataclass(frozen=True)
class Tensor:
    """A model input or output. A string in its shape is an input's dimension name, or an output's formula."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype.name, "shape": list(self.shape)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls(fields["name"], DType(fields["dtype"]).numpy, tuple(fields["shape"]))
        except (ImportError, AttributeError) as error:
            raise BundleError(f"arrays of {fields['dtype']} need the package ml_dtypes, 0.5 or later") from error


def describe(dtype: np.dtype[Any], shape: tuple[int | str, ...]) -> str:
    return f"{dtype.name}[{', '.join(map(str, shape))}]"


@dataclass(frozen=True)
class Cache:
    """A state pair that grows along an axis. The numbers are those of the C API's lists."""

    number: int
    input: int
    output: int
    axis: int
    room: str
    """The dimension that says how many positions its buffer has."""


@dataclass(frozen=True)
class ConditionalInput:
    """One that a run reads only if the boolean input `flag` has the value `read_if`."""

    input: int
    flag: int
    read_if: bool


@dataclass(frozen=True)
class Footprint:
    """The memory that a model takes on bare metal, in bytes."""

    weights: int
    code: int | None
    """With its tables. This and the stack are unknown where the user's compiler makes the code."""
    stack: int | None
    handles: int
    arena: int | None
    """This and the next are unknown where the dimensions have no useful bounds."""
    tensors: int | None
    """The inputs, outputs and states that are not in the arena."""


_ITEM_READERS: dict[str, Callable[[Any], Any]] = {
    "dimensions": lambda d: Dim(d["name"], min=d["min"], max=d["max"], typical=d["typical"]),
    **dict.fromkeys(("inputs", "outputs"), Tensor.from_json),
    "caches": lambda cache: Cache(**cache),
    "conditional_inputs": lambda each: ConditionalInput(**each),
    **dict.fromkeys(("tiers", "extra_files", "providers"), str),
}


@dataclass(frozen=True)
class Manifest:
    """The names of its fields are the file's keys, so none may change."""

    name: str
    target: str
    instruction_set: str
    """The lowest tier, or the device."""
    dimensions: tuple[Dim, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    library_sha256: str
    weights_id: str
    measures_sizes: bool = False
    """Some sizes depend on the data. The dimensions that no input has are then capacities for them."""
    caches: tuple[Cache, ...] = ()
    platform: str = "x86_64-linux"
    tiers: tuple[str, ...] = ()
    emit: str = "shared"
    embeds_weights: bool = False
    freestanding: bool = False
    extra_files: tuple[str, ...] = ()
    """Those that go with the library, such as its import library or its sources."""
    conditional_inputs: tuple[ConditionalInput, ...] = ()
    footprint: Footprint | None = None
    providers: tuple[str, ...] = ()
    """Who runs parts of a model for a GPU: `cpu`, if the host has any part, and those that run subgraphs."""

    @property
    def device(self) -> str:
        """Empty if the kernels run on the CPU."""
        return self.instruction_set if self.instruction_set in DEVICES else ""

    @property
    def files(self) -> dict[str, str]:
        """File names by role."""
        name, suffix = self.name, "a" if self.emit == "static" else _SHARED_SUFFIXES.get(self.platform, "so")
        library = "CMakeLists.txt" if self.emit == "source" else f"lib{name}.{suffix}"
        files = {"library": library, "header": f"{name}.h", "weights": f"{name}.weights", "example": "example.c"}
        if self.embeds_weights and self.emit != "source":
            del files["weights"]
        return files

    @property
    def file_names(self) -> set[str]:
        """Of all that the bundle is made of."""
        return {FILE, *self.files.values(), *self.extra_files}

    def to_json(self) -> dict[str, Any]:
        present = {name: value for name, value in vars(self).items() if value is not None}
        return {
            "format": FORMAT,
            "version": VERSION,
            **{name: list(value) if isinstance(value, tuple) else value for name, value in present.items()},
            "dimensions": [asdict(dimension) for dimension in self.dimensions],
            "inputs": [tensor.to_json() for tensor in self.inputs],
            "outputs": [tensor.to_json() for tensor in self.outputs],
            "caches": [asdict(cache) for cache in self.caches],
            "conditional_inputs": [asdict(each) for each in self.conditional_inputs],
            **({"footprint": asdict(self.footprint)} if self.footprint else {}),
            "files": self.files,
        }

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            fields = json.loads(text)
            if fields["format"] != FORMAT:
                raise ValueError("another format")
            if fields["version"] > VERSION:
                raise BundleError(
                    f"its format is version {fields['version']}, newer than {VERSION}: upgrade tensorkiln"
                )
            if not NAME_PATTERN.fullmatch(fields["name"]):
                raise ValueError("not a model name")
            if not all(map(_FILE_PATTERN.fullmatch, fields["extra_files"])):
                raise ValueError("not a file in the bundle")
            fields = {"conditional_inputs": [], "providers": []} | fields  # Older bundles have no such keys.
            fields["footprint"] = Footprint(**fields["footprint"]) if "footprint" in fields else None
            fields |= {name: tuple(map(read, fields[name])) for name, read in _ITEM_READERS.items()}
            return cls(**{name: fields[name] for name in cls.__dataclass_fields__})
        except (ValueError, KeyError, TypeError, ModelError) as error:
            raise BundleError(f"{FILE} is damaged, or is not a tensorkiln manifest") from error
