"""The options of a compile. Each is declared here once, and the Python API, the commands and the build file follow.

Importing this module imports none of the compiler, so that `--help` and a build with nothing to do start quickly.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.pixels import Pixels
from tensorkiln.core.target import DEVICES, PLATFORMS, Target, find_target, find_tiers
from tensorkiln.core.techniques import CHANGE_ROUNDING, Technique
from tensorkiln.runtime.manifest import EMITS, NAME_PATTERN

if TYPE_CHECKING:
    from tensorkiln.frontend.custom import CustomOperators
    from tensorkiln.frontend.source import ModelPass

_T = TypeVar("_T")


class Form(Enum):
    """The kind of value that an option has. The command line and the build file each know how to read every kind."""

    SWITCH = auto()
    COUNT = auto()
    CHOICE = auto()
    IDENTIFIER = auto()
    TEXT = auto()
    TARGET = auto()
    PATH = auto()
    NAMES = auto()
    PAIRS = auto()
    SHAPES = auto()
    CONSTANTS = auto()
    PIXELS = auto()
    OBJECT = auto()
    """Only Python can give it."""


class Effect(Enum):
    """What an option changes, which decides the commands that take it."""

    GRAPH = auto()
    PICTURES = auto()
    """The model's inputs and outputs, so that no reference can run beside it."""
    KERNELS = auto()
    PACKAGE = auto()


@dataclass(frozen=True)
class Declaration:
    form: Form
    effect: Effect
    help: str
    flag: str = ""
    """If it is not the option's name with hyphens."""
    choices: tuple[str, ...] = ()


def option(default: _T, form: Form, effect: Effect, help: str, **details: Any) -> _T:
    return field(default=default, metadata={"declaration": Declaration(form, effect, help, **details)})


class OptionError(ModelError, UnsupportedError):
    """A value that an option cannot have. Callers may expect either kind of error."""


def _check_choices(name: str, declaration: Declaration, value: Any) -> None:
    listed = ", ".join(declaration.choices)
    if declaration.form == Form.NAMES and not isinstance(value, list | tuple):
        raise OptionError(f"{name} must be a list with any of {listed}, not {value!r}")
    for choice in value if declaration.form == Form.NAMES else [value]:
        if choice not in declaration.choices:
            raise OptionError(f"{name} must be one of {listed}, not {choice!r}")


@dataclass(frozen=True, kw_only=True)
class PublicOptions:
    """The keywords of `tensorkiln.compile`."""

    shapes: Mapping[str, Sequence[int | str | Dim]] | None = option(
        None, Form.SHAPES, Effect.GRAPH, "The inputs' shapes. Default: those that the model declares.", flag="--shape"
    )
    constants: Mapping[str, Any] | None = option(
        None, Form.CONSTANTS, Effect.GRAPH, "Inputs to fix at compile time.", flag="--constant"
    )
    outputs: Sequence[str] | None = option(
        None, Form.NAMES, Effect.GRAPH, "The values to give instead of the model's outputs.", flag="--keep"
    )
    signature: str | None = option(
        None, Form.TEXT, Effect.GRAPH, "Which function of a TFLite model or a SavedModel. Default: the main one."
    )
    state: Mapping[str, str] | Literal["auto"] | None = option(
        None,
        Form.PAIRS,
        Effect.GRAPH,
        "For an input such as a key-value cache, the output that takes its place. With auto, they are paired by name.",
    )
    target: str = option(
        "host",
        Form.TARGET,
        Effect.GRAPH,
        f"What to build for: host, which is this CPU alone, or one of {', '.join([*PLATFORMS, *DEVICES])}. "
        "A tier or a GPU may follow a platform, as in x86_64-linux:avx2 or aarch64-android:opencl.",
    )
    offload: Sequence[str] | None = option(
        None, Form.NAMES, Effect.GRAPH, "With CUDA, who may take parts of the model.", choices=("cutlass", "tensorrt")
    )
    strict_math: bool = option(
        False, Form.SWITCH, Effect.GRAPH, "Leave out the rewrites that change rounding, such as Winograd convolution."
    )
    precision: str = option(
        "float32",
        Form.CHOICE,
        Effect.GRAPH,
        "The operands of large products: half is as accurate as float16, and int8 also packs the weights.",
        choices=("float32", "half", "int8"),
    )
    weights: str | None = option(
        None, Form.CHOICE, Effect.GRAPH, "Store the large weights in this type.", choices=("float16", "int8", "int4")
    )
    pixels: Pixels | None = option(
        None, Form.PIXELS, Effect.PICTURES, "Take 8-bit pixels, and give them if the model makes a picture."
    )
    operators: CustomOperators | None = option(
        None, Form.OBJECT, Effect.GRAPH, "Those made with `tensorkiln.lang`, by `domain::name` or a built-in's name."
    )
    passes: Sequence[ModelPass] = option(
        (), Form.OBJECT, Effect.GRAPH, "Functions from ModelProto to ModelProto, applied in order before the import."
    )
    records: str | os.PathLike[str] | None = option(
        None, Form.PATH, Effect.KERNELS, "The file of tuning records. Default: the one in the cache's folder."
    )
    name: str | None = option(
        None, Form.IDENTIFIER, Effect.PACKAGE, "The prefix of the C symbols. Default: the file's stem."
    )
    emit: str = option(
        "shared", Form.CHOICE, Effect.PACKAGE, "A shared library, an archive, or C files for CMake.", choices=EMITS
    )
    embed_weights: bool = option(False, Form.SWITCH, Effect.PACKAGE, "Put the weights in the library.")
    freestanding: bool = option(
        False, Form.SWITCH, Effect.PACKAGE, "Make a library that starts no threads, allocates nothing, opens no files."
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            declaration, value = each.metadata.get("declaration"), getattr(self, each.name)
            if declaration and declaration.choices and value is not each.default:
                _check_choices(each.name, declaration, value)
            if declaration and declaration.form == Form.COUNT and (value or 0) < 0:
                raise OptionError(f"{each.name} must be at least 0, not {value}")
        if self.name is not None and not NAME_PATTERN.fullmatch(self.name):
            rule = "at most 200 ASCII letters, digits and _, with no digit first"
            raise OptionError(f"the name {self.name!r} must be {rule}")


@dataclass(frozen=True, kw_only=True)
class Options(PublicOptions):
    """With those that only the tools use. One that has a declaration is a flag too."""

    rewrite_budget: int | None = option(
        None, Form.COUNT, Effect.GRAPH, "Make only the first N rewrites of the graph, to search for a wrong one."
    )
    without: frozenset[Technique] = frozenset()
    timed: bool = False
    """Build the library with a timer around each step."""
    incremental: bool = False
    """Give each function a file of its own: slower at first, but a later build compiles only what has changed."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """The label of a candidate to use, by group key, in the lead tier. These overrule the records."""

    @property
    def tiers(self) -> tuple[Target, ...]:
        lead = find_target(self.target)
        # A timeline is read by one tier's steps. And on ARM, only an operating system can say what the CPU has.
        has_one = self.timed or (self.freestanding and lead.architecture == "aarch64")
        return (lead,) if has_one else find_tiers(self.target)

    def in_possible_form(self) -> Options:
        """Where nothing loads a shared library, that default gives way. Bare metal has no files or heap either."""
        lead, emit = find_target(self.target), self.emit
        if emit == "shared" and not lead.has_shared_libraries:
            emit = "static" if lead.triple else "source"
        if lead.is_bare_metal:
            return replace(self, emit=emit, embed_weights=True, freestanding=True)
        return replace(self, emit=emit)

    @property
    def techniques(self) -> frozenset[Technique]:
        from tensorkiln.compiler.backends import backend_for

        usable = backend_for(find_target(self.target)).techniques - self.without
        return usable - CHANGE_ROUNDING if self.strict_math else usable


def declarations(options: type[PublicOptions] = Options) -> dict[str, Declaration]:
    return {each.name: each.metadata["declaration"] for each in fields(options) if each.metadata}
