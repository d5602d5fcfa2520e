"""Pictures as calibration data, prepared by the same code as in `tensorkiln images`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.pixels import Pixels
from tensorkiln.frontend.source import import_model
from tensorkiln.images.decoding import decode
from tensorkiln.images.survey import FORMAT_BY_EXTENSION, explain
from tensorkiln.runtime.arguments import list_tensors
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.model import Model
from tensorkiln.tools.quantize.plain import PER_CHANNEL_OPSET
from tensorkiln.tools.quantize.samples import DataFile


def picture_files(files: Sequence[Path], inputs: Sequence[Tensor], pixels: Pixels) -> list[DataFile]:
    """For those of the files that are named like pictures."""
    if not (pictures := [file for file in files if file.suffix.lower() in FORMAT_BY_EXTENSION]):
        return []
    if len(inputs) != 1 or len(inputs[0].shape) != 4:
        raise InputError(f"images need a model with one input of four axes, but this takes {list_tensors(inputs)}")
    echo = _echo(inputs[0])
    (picture,) = import_model(echo, pixels=Pixels()).inputs.values()
    if pixels.resize is None and pixels.crop is None and is_static(picture.shape):
        height, width = static_shape(picture.shape[1:3])
        pixels = replace(pixels, resize=(width, height))
    prepare = Model(build(echo, Options(pixels=pixels)))
    return [DataFile(path, partial(_read_picture, path, prepare)) for path in pictures]


def _echo(tensor: Tensor) -> onnx.ModelProto:
    """A model that returns one sample of the input. With a second output, its first is not made into pixels again."""
    code = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    inputs = [helper.make_tensor_value_info(tensor.name, code, (1, *tensor.shape[1:]))]
    nodes = [helper.make_node(operator, [tensor.name], [tensor.name + operator]) for operator in ("Identity", "Size")]
    graph = helper.make_graph(nodes, "echo", inputs, [onnx.ValueInfoProto(name=node.output[0]) for node in nodes])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", PER_CHANNEL_OPSET)])


def _read_picture(path: Path, prepare: Model) -> dict[str, Array]:
    (tensor,) = prepare.inputs
    try:
        levels = np.atleast_3d(np.asarray(decode(path, int(tensor.shape[3])).colour))
        return {tensor.name: prepare(levels[None])[0]}
    except Exception as error:  # Decoders raise all kinds of things on damaged files.
        raise InputError(f"calibration data {path}: {explain(error)}") from error
