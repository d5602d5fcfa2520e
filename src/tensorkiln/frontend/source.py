"""The frontend's entry points: a model, however it is given, to a graph."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

from tensorkiln.core.errors import ModelError
from tensorkiln.core.pixels import Pixels
from tensorkiln.frontend.custom import CustomOperators, GraphSource, checked_operators, defined_in
from tensorkiln.frontend.inputs import InputOptions, SizeOption
from tensorkiln.frontend.keras.frontend import KerasFrontend
from tensorkiln.frontend.onnx.frontend import OnnxFrontend
from tensorkiln.frontend.onnx.hooks import ModelPass
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.pixels import PixelOptions
from tensorkiln.frontend.protocol import Frontend
from tensorkiln.frontend.tflite.frontend import TfliteFrontend
from tensorkiln.frontend.torch.frontend import TorchFrontend
from tensorkiln.graph.graph import Graph

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["ModelPass", "Source", "default_name", "frontend_for", "import_model"]

Source: TypeAlias = "str | os.PathLike[str] | bytes | pb.ModelProto | ExportedProgram | GraphSource"


@dataclass
class _GraphFrontend(Frontend):
    source: GraphSource
    format = "tensorkiln"

    @classmethod
    def recognize(cls, source: object) -> Self | None:
        if isinstance(source, str) and (named := re.fullmatch(r"(.+\.py):(\w+)", source)):
            return cls(defined_in(*named.groups()))
        return cls(source) if isinstance(source, GraphSource) else None

    @property
    def name(self) -> str:
        return self.source.name

    def to_graph(self, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators) -> Graph:
        return self.source._build(options, outputs)

    def operator_names(self) -> Iterable[str]:
        return [self.name]


FRONTENDS: tuple[type[Frontend], ...] = (_GraphFrontend, KerasFrontend, TfliteFrontend, TorchFrontend, OnnxFrontend)
"""The first that recognises a source reads it. ONNX is last, as it takes whatever is left."""


def frontend_for(source: Source | Frontend) -> Frontend:
    if isinstance(source, Frontend):
        return source
    return next(frontend for kind in FRONTENDS if (frontend := kind.recognize(source)))


def import_model(
    source: Source | Frontend,
    shapes: Mapping[str, Sequence[SizeOption]] | None = None,
    constants: Mapping[str, object] | None = None,
    outputs: Iterable[str] | None = None,
    operators: CustomOperators | None = None,
    passes: Sequence[ModelPass] = (),
    pixels: Pixels | None = None,
    strict_math: bool = False,
    signature: str | None = None,
    fixes_batch: bool = False,
) -> Graph:
    """The source is left unchanged."""
    options = InputOptions(shapes, constants) if pixels is None else PixelOptions(shapes, constants, pixels)
    options.strict_math, options.signature, options.fixes_batch = strict_math, signature, fixes_batch
    custom, frontend = checked_operators(operators), frontend_for(source)
    if signature is not None and not frontend.has_signatures:
        raise ModelError(
            f"only TFLite models and SavedModels have signatures, and this model's format is {frontend.format}"
        )
    frontend.run_passes(passes)
    graph = frontend.to_graph(options, outputs, custom)
    options.finish(graph)
    graph.prune()
    return graph


def default_name(source: Source) -> str:
    """The file's stem as a C identifier, or "model" where there is none."""
    # C reserves the names that start with an underscore.
    name = re.sub(r"[^A-Za-z0-9]+", "_", frontend_for(source).name).strip("_")
    return f"model_{name}" if name[:1].isdigit() else name or "model"
