"""The file that the other engines get, in the model's own format, and the variables that they keep to themselves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorkiln.compiler.options import Options
from tensorkiln.core.dtypes import Array
from tensorkiln.frontend.source import frontend_for
from tensorkiln.frontend.tflite.frontend import TfliteFrontend
from tensorkiln.frontend.tflite.importer import entry_of, named_tensors
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.tools.bench.peer_model import write_peer_model
from tensorkiln.tools.bench.peer_tflite import write_peer_tflite


def write_for_peers(source: Path, manifest: Manifest, options: Options, folder: Path, outputs: Sequence[str]) -> Path:
    """`outputs`, if there are any, replace the model's own."""
    if isinstance(frontend := frontend_for(source), TfliteFrontend):
        write_peer_tflite(frontend, options, path := folder / "model.tflite", outputs)
    else:
        write_peer_model(source, manifest, options.constants or {}, path := folder / "model.onnx", outputs)
    return path


def variable_ports(source: Path, manifest: Manifest, options: Options) -> list[str]:
    """The inputs and outputs that are state pairs of variables, and that the model's file does not have."""
    if not isinstance(frontend := frontend_for(source), TfliteFrontend):
        return []
    entry = entry_of(frontend.model, options.signature)
    own = {*entry.inputs, *named_tensors(entry)}
    return [tensor.name for tensor in (*manifest.inputs, *manifest.outputs) if tensor.name not in own]


def with_fresh_variables(
    source: Path, manifest: Manifest, options: Options, feed: dict[str, Array]
) -> dict[str, Array]:
    """As they are in an engine that has just opened the model."""
    return feed | {
        name: np.zeros_like(feed[name]) for name in variable_ports(source, manifest, options) if name in feed
    }
