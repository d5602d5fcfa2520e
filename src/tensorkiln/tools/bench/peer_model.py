"""The ONNX file that the peers get: it tells them all that the compile options told tensorkiln."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike

from tensorkiln.runtime.manifest import Manifest


def write_peer_model(
    source: Path, manifest: Manifest, constants: Mapping[str, ArrayLike], destination: Path, outputs: Sequence[str] = ()
) -> None:
    """`outputs` replace the model's own."""
    model = onnx.load(source)
    graph, shapes = model.graph, {tensor.name: tensor.shape for tensor in manifest.inputs}
    for value in list(graph.input):
        tensor_type = value.type.tensor_type
        if value.name in constants:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            for default in [tensor for tensor in graph.initializer if tensor.name == value.name]:
                graph.initializer.remove(default)
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(constants[value.name], dtype), value.name))
            graph.input.remove(value)
        elif value.name in shapes:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor_type.elem_type, shapes[value.name]))
    if outputs:
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    onnx.save(model, destination, save_as_external_data=_weight_bytes(graph) > onnx.checker.MAXIMUM_PROTOBUF // 2)


def _weight_bytes(graph: onnx.GraphProto) -> int:
    return sum(len(tensor.raw_data) for tensor in graph.initializer)
