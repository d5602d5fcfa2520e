"""The frontend's entry points: a model, however it is given, to a graph."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from tensorkiln.frontend.inputs import InputOptions, SizeOption
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import read_model
from tensorkiln.graph.graph import Graph

Source: TypeAlias = str | os.PathLike[str] | bytes | pb.ModelProto


def import_model(
    source: Source,
    shapes: Mapping[str, Sequence[SizeOption]] | None = None,
    constants: Mapping[str, object] | None = None,
    outputs: Iterable[str] | None = None,
) -> Graph:
    """The graph of a model in a file, at `hf:ORG/REPO/FILE`, in bytes or in a ModelProto, which is left unchanged."""
    options = InputOptions(shapes, constants)
    graph = import_onnx(*read_model(source), options, outputs)
    graph.prune()
    return graph


def default_name(source: Source) -> str:
    """The file's stem as a C identifier, or "model" where there is none."""
    stem = Path(os.fsdecode(source)).stem if isinstance(source, str | os.PathLike) else ""
    # C reserves the names that start with an underscore.
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    return f"model_{name}" if name[:1].isdigit() else name or "model"
