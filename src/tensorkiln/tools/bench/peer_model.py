"""The ONNX file that the peers get: it tells them all that the compile options told tensorkiln."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike

from tensorkiln.frontend.onnx.reader import read_model
from tensorkiln.frontend.onnx.tensors import external_bytes, external_tensors
from tensorkiln.runtime.manifest import Manifest


def write_peer_model(
    source: Path, manifest: Manifest, constants: Mapping[str, ArrayLike], destination: Path, outputs: Sequence[str] = ()
) -> None:
    """`outputs` replace the model's own."""
    model = _load_whole(source)
    graph, shapes = model.graph, {tensor.name: tensor.shape for tensor in manifest.inputs}
    for value in list(graph.input):
        is_optional = value.type.HasField("optional_type")
        tensor_type = (value.type.optional_type.elem_type if is_optional else value.type).tensor_type
        if is_optional and constants.get(value.name) is None:
            continue  # The feed has it, or leaves it out.
        if value.name in constants:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            for default in [tensor for tensor in graph.initializer if tensor.name == value.name]:
                graph.initializer.remove(default)
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(constants[value.name], dtype), value.name))
            graph.input.remove(value)
        elif value.name in shapes:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor_type.elem_type, shapes[value.name]))
    _leave_out_zip_maps(model)
    if outputs:
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    onnx.save(model, destination, save_as_external_data=_weight_bytes(graph) > onnx.checker.MAXIMUM_PROTOBUF // 2)


def _leave_out_zip_maps(model: onnx.ModelProto) -> None:
    """tensorkiln gives the scores as a tensor, so a peer must, and must not be timed while it builds maps of them."""
    for node in model.graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap"):
            node.CopyFrom(onnx.helper.make_node("Identity", list(node.input), list(node.output), node.name))
            for value in (*model.graph.output, *model.graph.value_info):
                if value.name in node.output:
                    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))


def _load_whole(source: Path) -> onnx.ModelProto:
    """External data is found as the compiler finds it. `onnx.load` refuses links, of which download caches consist."""
    model, (_, data_files) = onnx.load(source, "protobuf", load_external_data=False), read_model(source)
    for tensor in external_tensors(model):
        tensor.raw_data = external_bytes(tensor, data_files).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def _weight_bytes(graph: onnx.GraphProto) -> int:
    return sum(len(tensor.raw_data) for tensor in graph.initializer)
