"""The frontend's entry points: a model, however it is given, to a graph."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln.core.errors import ModelError
from tensorkiln.core.pixels import Pixels
from tensorkiln.frontend.custom import CustomOperators, GraphSource, checked_operators
from tensorkiln.frontend.inputs import InputOptions, SizeOption
from tensorkiln.frontend.onnx.hooks import ModelPass, apply_passes
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import read_model
from tensorkiln.frontend.pixels import PixelOptions
from tensorkiln.frontend.torch import import_torch, is_torch_source
from tensorkiln.graph.graph import Graph

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["ModelPass", "Source", "default_name", "import_model"]

Source: TypeAlias = "str | os.PathLike[str] | bytes | pb.ModelProto | ExportedProgram | GraphSource"


def import_model(
    source: Source,
    shapes: Mapping[str, Sequence[SizeOption]] | None = None,
    constants: Mapping[str, object] | None = None,
    outputs: Iterable[str] | None = None,
    operators: CustomOperators | None = None,
    passes: Sequence[ModelPass] = (),
    pixels: Pixels | None = None,
) -> Graph:
    """The source is left unchanged."""
    options = InputOptions(shapes, constants) if pixels is None else PixelOptions(shapes, constants, pixels)
    custom = checked_operators(operators)
    if not (isinstance(source, GraphSource) or is_torch_source(source)):
        graph = import_onnx(*apply_passes(passes, *read_model(source)), options, outputs, custom)
    elif passes:
        raise ModelError("passes work on a ModelProto, so the source must be an ONNX model")
    elif isinstance(source, GraphSource):
        graph = source._build(options, outputs)
    else:
        graph = import_torch(source, options, outputs, custom)
    options.finish(graph)
    graph.prune()
    return graph


def default_name(source: Source) -> str:
    """The file's stem as a C identifier, or "model" where there is none."""
    stem = Path(os.fsdecode(source)).stem if isinstance(source, str | os.PathLike) else ""
    stem = source.name if isinstance(source, GraphSource) else stem
    # C reserves the names that start with an underscore.
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    return f"model_{name}" if name[:1].isdigit() else name or "model"
